"""Ranking metrics. Imports neither Ray nor DeepSpeed."""
