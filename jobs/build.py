"""Run every stage that the recipe has a section for, reusing finished ones."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["build", *sys.argv[1:]]))
