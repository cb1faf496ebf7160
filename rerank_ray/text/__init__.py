"""Normalization, MinHash, LSH and BM25 analysis of Arrow string columns. Imports neither Ray nor DeepSpeed."""
