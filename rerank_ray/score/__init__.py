"""Add a `score` column to a table of query-passage pairs."""
