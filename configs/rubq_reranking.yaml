# MTEB's RuBQReranking. It is built from RuBQ 2.0, so a model that trained on RuBQ cannot be scored fairly on it.
output: runs/rubq_reranking
evaluate:
  sets:
    RuBQReranking:
      dataset: mteb/RuBQReranking
      revision: e8233e2234f8b24ab47f203b69d1161c3c0bc5a1
      metric: map_at_1000
      mteb_languages: rus-Cyrl
  models:
    mminilm: cross-encoder/mmarco-mMiniLMv2-L12-H384-v1
