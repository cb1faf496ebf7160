"""Run the recipe's evaluate stage alone."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
