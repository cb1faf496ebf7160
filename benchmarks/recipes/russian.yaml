# RU-Reranker-Mega's mix in small: mostly NLI and paraphrase. RERANK_RAY_DATA names the folder that holds them.
output: runs/russian
curate:
  language: ru
  sources:
    xnli: {kind: nli, path: "${oc.env:RERANK_RAY_DATA}/xnli-ru", licence: CC BY-NC 4.0}
    terra-rcb: {kind: nli, path: "${oc.env:RERANK_RAY_DATA}/terra-rcb-sample-ru", licence: MIT}
    paraphraser: {kind: graded, path: "${oc.env:RERANK_RAY_DATA}/paraphraser-ru", threshold: 0, licence: MIT}
    stsb: {kind: graded, path: "${oc.env:RERANK_RAY_DATA}/stsb-multi-mt/stsb-ru-*", threshold: 3.0}
    xquad: {kind: qa, path: "${oc.env:RERANK_RAY_DATA}/xquad/xquad.ru.json.gz", licence: CC BY-SA 4.0}
train:
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  max_length: 128
  validation_rows: 0
  pairs: {epochs: 1, max_rows: 6400, learning_rate: 5.0e-5}
evaluate:
  sets:
    tydiqa: {path: "${oc.env:RERANK_RAY_DATA}/tydiqa-goldp-ru", depth: 10, max_queries: 300}
  latency_queries: 0
