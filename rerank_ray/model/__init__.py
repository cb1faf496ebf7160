"""Tokenising, batching and the forward pass. Imports neither Ray nor DeepSpeed."""
