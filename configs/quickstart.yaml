# The default recipe: a small real model learns a help desk's in-house terms from a model-written sample.
# See sample/README.md.
output: runs/quickstart
curate:
  language: en
  sources:
    faq: {kind: qa, path: "${recipe_folder:}/sample/faq.csv"}
train:
  model: cross-encoder/ms-marco-TinyBERT-L2-v2
evaluate:
  sets:
    helpdesk: {path: "${recipe_folder:}/sample/helpdesk"}
