"""Train a single-label cross-encoder on a dataset, with Ray Train and DeepSpeed."""
