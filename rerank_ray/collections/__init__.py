"""Retrieval collections (corpus, queries, qrels and candidates): layout detection and loading."""
