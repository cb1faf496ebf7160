# A Russian reranker that learns relevance: questions, mined negatives and a teacher. RU-Reranker-Mega is 99% NLI and
# paraphrase, and this recipe keeps only a little of that. It has not been run on these Hub datasets.
output: runs/ru_reranker_qa
curate:
  language: ru  # with the gentle rules: the strict length ratio drops a typical question and paragraph
  sources:
    sberquad:
      kind: qa
      dataset: kuznetsoffandrey/sberquad
      config: sberquad
      splits: [train, validation]
      passage: context
    nli:
      kind: nli
      dataset: cointegrated/nli-rus-translated-v2021
      columns: {query: premise_ru, passage: hypothesis_ru, label: label}
      where: {source: [snli, mnli]}
      cap: 50000
distill:
  collections:
    sberquad: {dataset: kuznetsoffandrey/sberquad, split: train}  # less the questions that are held out below
  teacher: {name: BAAI/bge-reranker-v2-m3, max_length: 512}
  list_size: 16
train:
  model: deepvk/RuModernBERT-small
  pairs: {loss: bce, epochs: 1, batch_size: 128, learning_rate: 5.0e-5}
  lists: {epochs: 2, batch_size: 16, learning_rate: 5.0e-5}
evaluate:
  sets:
    sberquad: {path: held_out/sberquad, depth: 20}
