"""One self-contained HTML page that reports on the stages that ran."""
