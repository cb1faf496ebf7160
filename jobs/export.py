"""Run the recipe's export stage alone."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
