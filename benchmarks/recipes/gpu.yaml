# For benchmarks/gpu_pipeline.py. MiniLM is both teacher and student: a small model is the hardest to keep a GPU busy.
output: runs/gpu
distill:
  collections:
    scifact: {path: "${oc.env:RERANK_RAY_DATA}/scifact", split: train, made_queries: 20000}
  teacher: cross-encoder/ms-marco-MiniLM-L6-v2
train:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
  zero_stage: 2
  lists: {max_steps: 1000}
evaluate:
  sets:
    scifact: {path: "${oc.env:RERANK_RAY_DATA}/scifact", split: test}
  models: {teacher: null}  # it equals `base`
