"""Scoring and embedding on Ray workers."""
