"""The `compare` command: its arguments and its text."""

import argparse
from collections.abc import Sequence

from rerank_ray.compare.pairing import NoPairsError, SetComparison, compare_on_set
from rerank_ray.compare.runs import Run, load_run
from rerank_ray.compare.settings_diff import list_differing_settings
from rerank_ray.console.tables import format_table
from rerank_ray.errors import UserError, redact_secrets
from rerank_ray.metrics.formatting import format_metric_name


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("outputs", nargs="+", metavar="OUTPUT", help="each is compared with the first")
    parser.add_argument("--metric", help="such as mrr_at_10 (default: each set's main metric in the first run)")
    parser.add_argument("--system", help="such as blended (default: each run's trained model, or its only one)")
    arguments = parser.parse_intermixed_args(argv)
    print(redact_secrets(compare_outputs(arguments.outputs, arguments.metric, arguments.system)))


def compare_outputs(outputs: Sequence[str], metric: str | None = None, system: str | None = None) -> str:
    """Return a table for each set that the runs share, and one of the settings that differ."""
    if len(outputs) < 2:
        raise UserError(f"compare needs at least two output directories, but got {len(outputs)}")
    runs = [load_run(output, system) for output in outputs]
    set_names = dict.fromkeys(name for run in runs for name in run.list_set_names())
    blocks = []
    skip_reasons = []
    for set_name in set_names:
        if missing_names := [run.name for run in runs if set_name not in run.list_set_names()]:
            skip_reasons.append(f"{set_name}: no set of this name has results in {', '.join(missing_names)}.")
            continue
        try:
            comparison = compare_on_set(runs, set_name, metric or runs[0].summary["sets"][set_name]["metric"])
        except NoPairsError as error:
            skip_reasons.append(str(error))
        else:
            blocks.append(_format_set(set_name, runs, comparison))
    if not blocks:
        raise UserError("\n  ".join(["the runs have no ranked queries in common.", *skip_reasons]))
    if skip_reasons:
        blocks.append("\n  ".join(["Not compared:", *skip_reasons]))
    return "\n\n".join([*blocks, _format_settings(runs)])


def _format_set(set_name: str, runs: Sequence[Run], comparison: SetComparison) -> str:
    rows: list[list[object]] = [[runs[0].name, runs[0].system, comparison.means[0], "", "", "", ""]]
    for run, mean, difference in zip(runs[1:], comparison.means[1:], comparison.differences, strict=True):
        interval = difference["interval"]
        rows.append(
            [
                run.name,
                run.system,
                mean,
                f"{difference['difference']:+.4f}",
                f"{interval[0]:+.4f} to {interval[1]:+.4f}" if interval else "",
                f"{difference['wins']:,}/{difference['losses']:,}",
                difference["verdict"],
            ]
        )
    metric_name = format_metric_name(comparison.metric)
    table = format_table(["run", "system", metric_name, "difference", "95% interval", "wins/losses", "verdict"], rows)
    return "\n".join([f"{set_name}: {comparison.query_count:,} queries", table, *comparison.notes])


def _format_settings(runs: Sequence[Run]) -> str:
    if differing_rows := list_differing_settings([run.read_settings() for run in runs]):
        return format_table(["setting", *(run.name for run in runs)], differing_rows)
    if len({run.output.read_manifest("evaluate").fingerprint for run in runs}) > 1:
        return "The settings are the same, but the content of an input file or a model differs."
    return "The settings and the inputs are the same."
