"""The arguments of `rerank-ray init`."""

import argparse
from collections.abc import Sequence


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a table, or a directory of tables or of documents")
    parser.add_argument("--config", metavar="FILE", default="recipe.yaml", help="to write (default: recipe.yaml)")
    parser.add_argument("--model", metavar="NAME", help="to train or evaluate: a Hub id or a directory")
    parser.add_argument(
        "--encoding",
        action="append",
        default=[],
        metavar="[GLOB=]NAME",
        help="of all or some text files, such as cp1251",
    )
    arguments = parser.parse_intermixed_args(argv)
    from rerank_ray.formats.text_encoding import parse_encoding_arguments
    from rerank_ray.scaffold.recipe_writer import write_recipe

    encoding = parse_encoding_arguments(arguments.encoding)
    print(write_recipe(arguments.paths, arguments.config, encoding, arguments.model))
