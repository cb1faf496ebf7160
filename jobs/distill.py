"""Retrieve candidates and let a teacher order them."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["distill", *sys.argv[1:]]))
