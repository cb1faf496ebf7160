# The Polish RankNet reranker (arXiv 2402.14318): a 13B mT5 teacher orders lists of 20 for a RoBERTa student.
# The retriever, the choice of the 20 and the optimiser's settings are this project's; the authors' are not confirmed.
# The teacher takes about 26 GB of each GPU in bf16. It has no stated licence, and the student's is LGPL-3.0.
output: runs/pl_ranknet
distill:
  collections:
    msmarco:  # about 503,000 training queries; the authors had 800,000
      dataset: clarin-knext/msmarco-pl
      qrels: hf://datasets/clarin-knext/msmarco-pl-qrels
      split: train
      language: pl
    # No public copy of these was found. Each may be your own table of questions and answers.
    eli5: null
    medical: null
  retriever: {name: sdadas/mmlw-retrieval-roberta-large, kind: embedding, query_prefix: "zapytanie: "}
  teacher: {name: unicamp-dl/mt5-13b-mmarco-100k, kind: monot5, max_length: 512}
  list_size: 20
  val_share: 0.002
train:
  model: sdadas/polish-roberta-large-v2
  zero_stage: 2
  lists: {loss: ranknet, epochs: 1, batch_size: 32, learning_rate: 1.0e-5}
