# The Polish recipe in small, on two cores. RERANK_RAY_DATA names the folder that holds the sets.
# For RankNet, add train.lists.loss=ranknet.
output: runs/polish
curate:
  language: pl
  sources:
    poquad: {kind: qa, path: "${oc.env:RERANK_RAY_DATA}/poquad-pl", licence: GPL-3.0}
    czy-wiesz:
      kind: pairs
      path: "${oc.env:RERANK_RAY_DATA}/czy-wiesz-pl"
      columns: {query: 1, passage: 2, label: 3}
      licence: CC BY-SA 3.0
distill:
  collections:
    curated: {path: dataset/train, max_queries: 450, query_order: md5}
  retriever: bm25
  teacher: {name: cross-encoder/mmarco-mMiniLMv2-L12-H384-v1, max_length: 128}
  list_size: 6
  val_share: 0
train:
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  max_length: 128
  validation_rows: 0
  lists: {epochs: 1, batch_size: 4, learning_rate: 5.0e-5}
evaluate:
  sets:
    held_out: {path: dataset/test, retriever: bm25, depth: 10, max_queries: 200, query_order: md5}
  latency_queries: 0
