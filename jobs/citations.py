"""Build a citation-reranking benchmark from a table of papers."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["citations", *sys.argv[1:]]))
