"""Run the recipe's train stage alone."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
