"""Status lines, progress, tables and log capture. Nothing here imports Ray."""
