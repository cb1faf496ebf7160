"""The `init` command: write a first recipe for a user's files."""
