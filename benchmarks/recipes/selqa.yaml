# Reference value, nDCG@10 / MAP: 0.926 / 0.901.
output: runs/selqa
evaluate:
  sets:
    selqa: {path: "${oc.env:RERANK_RAY_DATA}/selqa", split: test}
  models:
    minilm: {name: cross-encoder/ms-marco-MiniLM-L6-v2, max_length: 128}
