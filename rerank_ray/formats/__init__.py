"""Readers and writers for table files and TREC files."""
