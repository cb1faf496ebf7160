"""First-stage retrieval: BM25, dense search and rank fusion."""
