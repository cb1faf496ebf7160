"""Files by URL, the output directory and model files. Nothing here imports Ray."""
