# configs/ru_reranker_qa.yaml in small, on about as many tokens as russian.yaml. RERANK_RAY_DATA holds the sets.
output: runs/russian_qa
curate:
  language: ru
  sources:
    xnli: {kind: nli, path: "${oc.env:RERANK_RAY_DATA}/xnli-ru", cap: 1000, licence: CC BY-NC 4.0}
    xquad: {kind: qa, path: "${oc.env:RERANK_RAY_DATA}/xquad/xquad.ru.json.gz", licence: CC BY-SA 4.0}
distill:
  collections:
    xquad: {path: "${oc.env:RERANK_RAY_DATA}/xquad/xquad.ru.json.gz", max_queries: 400, query_order: md5}
  teacher: {name: cross-encoder/mmarco-mMiniLMv2-L12-H384-v1, max_length: 128}
  list_size: 6
  val_share: 0.02
train:
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  max_length: 128
  validation_rows: 0
  pairs: {epochs: 1, max_rows: 640, learning_rate: 5.0e-5}
  lists: {epochs: 1, batch_size: 4, learning_rate: 5.0e-5}
evaluate:
  sets:
    tydiqa: {path: "${oc.env:RERANK_RAY_DATA}/tydiqa-goldp-ru", depth: 10, max_queries: 300}
  models: {teacher: null}
  latency_queries: 0
