# RU-Reranker-Mega, rebuilt from its upstream datasets by the eight steps of its card.
# The card names no upstream ids and leaves some rules open, so the row counts will differ from its 1,589,217.
# Four of the NLI originals are non-commercial. A licence left out here is one that could not be confirmed.
output: runs/ru_reranker_mega
curate:
  language: ru
  rules: strict
  sources:
    nli-snli:
      <<: &nli
        kind: nli
        dataset: cointegrated/nli-rus-translated-v2021
        columns: {query: premise_ru, passage: hypothesis_ru, label: label}
      where: {source: snli}
      licence: CC BY-SA 4.0
    nli-mnli: {<<: *nli, where: {source: mnli}, licence: 'mixed, permissive'}
    nli-iie: {<<: *nli, where: {source: iie}}
    nli-qnli: {<<: *nli, where: {source: qnli}}
    # Which side holds FEVER's claim is not documented. The evidence, which is longer, is the premise.
    nli-fever: {<<: *nli, where: {source: fever}, query_side: longer, licence: CC BY-SA 3.0}
    nli-anli_r1: {<<: *nli, where: {source: anli_r1}, licence: CC BY-NC 4.0}
    nli-anli_r2: {<<: *nli, where: {source: anli_r2}, licence: CC BY-NC 4.0}
    nli-anli_r3: {<<: *nli, where: {source: anli_r3}, licence: CC BY-NC 4.0}
    nli-scitail: {<<: *nli, where: {source: scitail}}
    nli-help: {<<: *nli, where: {source: help}, licence: CC BY-SA 4.0}
    nli-imppres: {<<: *nli, where: {source: imppres}, licence: CC BY-NC 4.0}
    nli-sick: {<<: *nli, where: {source: sick}, licence: CC BY-NC-SA 3.0}
    nli-add_one_rte: {<<: *nli, where: {source: add_one_rte}}
    nli-joci: {<<: *nli, where: {source: joci}}
    nli-mpe: {<<: *nli, where: {source: mpe}}
    nli-monli: {<<: *nli, where: {source: monli}}
    nli-copa: {<<: *nli, where: {source: copa}}
    paraphrase:
      kind: graded
      dataset: cointegrated/ru-paraphrase-NMT-Leipzig
      data_files: [train.csv, val.csv, test.csv]  # not train_labelled.csv, which `train*` would match
      columns: {query: original, passage: ru, label: p_good}
      threshold: 0.5
      licence: CC BY 4.0
    sberquad:
      kind: qa
      dataset: kuznetsoffandrey/sberquad
      config: sberquad
      splits: [train, validation]  # the test split is not known to have answers
      passage: both
    rubq:  # a model trained on it cannot be scored fairly on RuBQReranking, unless that set is under `evaluate`
      kind: qa
      dataset: d0rj/RuBQ_2.0
      columns: {query: question_text, answer: answer_text}  # its `query` column is SPARQL
      passage: answer
      licence: CC BY-SA 4.0
train:
  model: deepvk/RuModernBERT-small
  zero_stage: 2
  # The card gives the loss, the schedule's shape and the patience. The other numbers are this project's choice.
  pairs:
    loss: bce
    balance_classes: true
    label_smoothing: 0.1
    schedule: cosine
    warmup: 0.1
    patience: 3
    epochs: 3
    batch_size: 128
    learning_rate: 5.0e-5
evaluate:
  sets:
    held_out: dataset/test
