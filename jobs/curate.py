"""Run the recipe's curate stage alone."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["curate", *sys.argv[1:]]))
