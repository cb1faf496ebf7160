"""The arguments of `rerank-ray serve`."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec

from pydantic import ValidationError

from rerank_ray.errors import UserError
from rerank_ray.serve.settings import ServeSettings, format_validation_error


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # the defaults are those of `ServeSettings`
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 for every interface (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 for any free port (default: 8000)")
    for name, field in ServeSettings.model_fields.items():
        option = f"--{name.replace('_', '-')}"
        if field.is_required():
            parser.add_argument(name, metavar=name.upper(), help=field.description)
        elif field.annotation is bool:
            parser.add_argument(option, action="store_true", help=field.description)
        else:
            default_note = "" if field.default is None else f" (default: {field.default})"
            parser.add_argument(option, help=f"{field.description}{default_note}")


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_arguments(parser)
    arguments = vars(parser.parse_args(argv))
    host, port = arguments.pop("host"), arguments.pop("port")
    try:
        settings = ServeSettings.model_validate(arguments)
    except ValidationError as error:
        raise UserError(format_validation_error(error)) from None
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise UserError("`serve` needs the 'serve' extra: pip install '.[serve]'")
    from rerank_ray.serve.standalone import run_server

    run_server(settings, host, port)
