"""Build a citation-reranking benchmark from a table of papers."""
