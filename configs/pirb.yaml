# PIRB's 32 public tasks, from the folder that PIRB's own tool prepares (PIRB_DATA names it).
# Its reranker board caps each task at 1,000 queries and reranks the top 100 of one dense retriever.
# The nine Web tasks are not public, so this mean is not comparable with the board's, such as the published 62.65.
output: runs/pirb
evaluate:
  models:
    ranknet: sdadas/polish-reranker-large-ranknet
  sets:
    mfaq:
      <<: &task
        max_queries: 1000
        language: pl
        retriever: {name: sdadas/mmlw-retrieval-roberta-large, kind: embedding, query_prefix: "zapytanie: "}
      path: ${oc.env:PIRB_DATA,data}/mfaq
    gpt-exams: {<<: *task, path: "${oc.env:PIRB_DATA,data}/gpt-exams"}
    maupqa-1z10: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-1z10", query_order: md5}
    maupqa-czy-wiesz-v2: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-czy-wiesz-v2", query_order: md5}
    maupqa-gpt3-cc: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-gpt3-cc", query_order: md5}
    maupqa-gpt3.5-cc: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-gpt3.5-cc", query_order: md5}
    maupqa-gpt3.5-wiki: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-gpt3.5-wiki", query_order: md5}
    maupqa-mkqa: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-mkqa", query_order: md5}
    maupqa-mqa: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-mqa", query_order: md5}
    maupqa-multilingual-NLI: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-multilingual-NLI", query_order: md5}
    maupqa-poleval2021-pairs: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-poleval2021-pairs", query_order: md5}
    maupqa-poquad: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-poquad", query_order: md5}
    maupqa-templates: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-templates", query_order: md5}
    maupqa-wiki-def: {<<: *task, path: "${oc.env:PIRB_DATA,data}/maupqa-wiki-def", query_order: md5}
    poleval-2022-dev-0-wiki-trivia: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/wiki-trivia", split: dev-0}
    poleval-2022-test-A-wiki-trivia: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/wiki-trivia", split: test-A}
    poleval-2022-test-A-legal-questions: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/legal-questions", split: test-A}
    poleval-2022-test-A-allegro-faq: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/allegro-faq", split: test-A}
    poleval-2022-test-B-wiki-trivia: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/wiki-trivia", split: test-B}
    poleval-2022-test-B-legal-questions: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/legal-questions", split: test-B}
    poleval-2022-test-B-allegro-faq: {<<: *task, path: "${oc.env:PIRB_DATA,data}/poleval-2022/allegro-faq", split: test-B}
    arguana-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/arguana-pl", ignore_identical_ids: true}
    dbpedia-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/dbpedia-pl"}
    fiqa-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/fiqa-pl"}
    hotpotqa-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/hotpotqa-pl"}
    msmarco-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/msmarco-pl"}
    nfcorpus-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/nfcorpus-pl"}
    nq-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/nq-pl"}
    quora-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/quora-pl", ignore_identical_ids: true}
    scidocs-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/scidocs-pl"}
    scifact-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/scifact-pl"}
    trec-covid-pl: {<<: *task, path: "${oc.env:PIRB_DATA,data}/trec-covid-pl"}
