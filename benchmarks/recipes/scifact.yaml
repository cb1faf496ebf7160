# Reference values, nDCG@10 / MAP: BM25 0.686 / 0.644, reranked 0.686 / 0.651.
output: runs/scifact
evaluate:
  sets:
    scifact: {path: "${oc.env:RERANK_RAY_DATA}/scifact", split: test, depth: 100}
  models:
    minilm: cross-encoder/ms-marco-MiniLM-L6-v2
