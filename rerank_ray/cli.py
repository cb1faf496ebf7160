"""The `rerank-ray` command. Exit status: 0 on success, 2 for a UserError, 1 for any other failure."""

import argparse
import atexit
import gc
import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from rerank_ray.errors import NoGainError, UserError, redact_secrets

COMMAND_DESCRIPTIONS = {
    "init": "look at your files and write a recipe for them",
    "build": "run every stage that the recipe has a section for, reusing finished ones",
    "citations": "build a citation-reranking benchmark from a table of papers",
    "curate": "clean, deduplicate and split the sources",
    "distill": "retrieve candidates and let a teacher order them",
    "train": "train a cross-encoder on the curated pairs and the teacher's lists",
    "evaluate": "compare the first stage and the models on sets with judgments",
    "score": "add a score to each row of a table of pairs",
    "export": "export a model to ONNX and check the result",
    "compare": "compare the finished runs in two or more output directories",
    "serve": "serve a model over HTTP, with Cohere's, Jina's and TEI's rerank routes",
}
# These commands take no recipe. Each module's `run_command` adds its own arguments to a parser.
COMMAND_MODULES = {
    "init": "rerank_ray.scaffold.command",
    "compare": "rerank_ray.compare.command",
    "serve": "rerank_ray.serve.command",
}


def _build_parser() -> argparse.ArgumentParser:
    command_lines = [f"  {name:<10}{description}" for name, description in COMMAND_DESCRIPTIONS.items()]
    parser = argparse.ArgumentParser(
        prog="rerank-ray",
        description="One recipe file takes raw text sources to a trained, evaluated reranker.",
        epilog="commands:\n" + "\n".join(command_lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMAND_DESCRIPTIONS, metavar="COMMAND", help="one of the commands below")
    parser.add_argument("--config", metavar="FILE", help="a recipe, or a shipped one's name (default: quickstart)")
    parser.add_argument("--dry-run", action="store_true", help="check the recipe and say what would run")
    parser.add_argument("--sample", type=int, metavar="N", help="try it on N rows of each source, in OUTPUT-sample")
    parser.add_argument("--require-gain", action="store_true", help="fail unless the model clearly beats the baseline")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as train.workers=8")
    return parser


def _run_command(argv: Sequence[str]) -> None:
    if argv and argv[0] in COMMAND_MODULES:
        parser = argparse.ArgumentParser(prog=f"rerank-ray {argv[0]}", description=COMMAND_DESCRIPTIONS[argv[0]])
        importlib.import_module(COMMAND_MODULES[argv[0]]).run_command(parser, argv[1:])
        return
    arguments = _build_parser().parse_intermixed_args(argv)
    if arguments.command in COMMAND_MODULES:
        raise UserError(f"`{arguments.command}` must be the first argument, before its files and options")
    from rerank_ray.pipeline import build, dry_run

    stage_name = None if arguments.command == "build" else arguments.command
    if arguments.dry_run:
        dry_run(arguments.config, arguments.overrides, only=stage_name, sample=arguments.sample)
    else:
        build(
            arguments.config,
            arguments.overrides,
            only=stage_name,
            sample=arguments.sample,
            require_gain=arguments.require_gain,
        )


def main(argv: Sequence[str] | None = None) -> int:
    # `ray job stop` sends SIGTERM; unwinding releases the output's lease and stops a Ray that this process started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(gc.freeze)  # the garbage collection at exit would take a second
    try:
        _run_command(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"error: {redact_secrets(str(error))}", file=sys.stderr)
        return 2
    except NoGainError as error:
        print(f"No gain is shown.\n{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last finished stage.", file=sys.stderr)
        return 1
    except Exception:
        print(redact_secrets(traceback.format_exc()), file=sys.stderr)
        return 1
    return 0
