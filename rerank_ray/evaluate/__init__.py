"""Compare the first stage and the rerankers on sets with relevance judgments."""
