# RuSciBenchReranking with its card's example model. Despite the name the papers are Chinese, and that model English.
output: runs/ruscibench_reranking
evaluate:
  sets:
    RuSciBenchReranking:
      dataset: mlsa-iai-msu-lab/ru_sci_bench_zho_cite_reranking
      revision: ae23f294e61749ba1ecdfd42186e7c51226344ab
      ignore_identical_ids: true
      mteb_languages: cmn-Hans
  models:
    minilm: sentence-transformers/all-MiniLM-L6-v2
