"""The same as `rerank-ray init`."""

import sys

from rerank_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["init", *sys.argv[1:]]))
