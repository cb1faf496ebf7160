"""Run the recipe's score stage alone."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["score", *sys.argv[1:]]))
