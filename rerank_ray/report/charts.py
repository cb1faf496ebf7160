"""Charts as inline SVG. Text stays text and is rendered by the browser, which has fonts for every script.

`page.html` calls the `plot_*` functions by name.
"""

import functools
import io
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, cast

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from rerank_ray.metrics.formatting import format_metric_name

BLUE = "#2563eb"
ORANGE = "#ea7a1c"
GREY = "#94a3b8"
MARKERS = "os^Dv*"
MAX_LABEL_CHARACTERS = 30
RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # makes element ids deterministic
    "text.parse_math": False,
    "font.size": 9,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
}


def render_as_svg[**Parameters](plot: Callable[Concatenate[Axes, Parameters], None]) -> Callable[Parameters, Markup]:
    """Turn a function that plots on an `Axes` into one that takes the other arguments and returns an SVG element."""

    @functools.wraps(plot)
    def render_chart(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Markup:
        buffer = io.StringIO()
        # Matplotlib warns of glyphs that its own font lacks, but the browser does not use that font.
        with mpl.rc_context(RC_PARAMS), warnings.catch_warnings(action="ignore"):
            figure = Figure((5, 2.8), layout="constrained")
            plot(figure.subplots(), *args, **kwargs)
            figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        document = buffer.getvalue()
        return Markup(document[document.index("<svg") :])

    return render_chart


def _set_category_y_axis(axes: Axes, names: list[str]) -> range:
    """List `names` from top to bottom, and return their y positions."""
    positions = range(len(names))
    cast(Figure, axes.figure).set_figheight(max(2.8, 0.8 + 0.22 * len(names)))
    axes.set_yticks(positions, [name[:MAX_LABEL_CHARACTERS] for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    return positions


def _set_log_x_axis(axes: Axes) -> None:
    """Use a logarithmic scale with decimal tick labels."""
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:,g}")


def _get_series(points: Sequence[Mapping[str, float]], key: str) -> tuple[list[float], list[float]]:
    """Return the steps and the values of the points that have `key`."""
    matching_points = [point for point in points if key in point]
    return [point["step"] for point in matching_points], [point[key] for point in matching_points]


@render_as_svg
def plot_label_counts(axes: Axes, sources: Mapping[str, Any]) -> None:
    positions = _set_category_y_axis(axes, list(sources))
    positive_counts = [sum(source["positives"].values()) for source in sources.values()]
    negative_counts = [source["kept"] - count for source, count in zip(sources.values(), positive_counts, strict=True)]
    axes.barh(positions, positive_counts, 0.6, color=BLUE, label="positive")
    axes.barh(positions, negative_counts, 0.6, left=positive_counts, color=GREY, label="negative")
    axes.set_xlabel("rows kept")
    axes.figure.legend(loc="outside upper right", ncols=2)


@render_as_svg
def plot_length_histograms(axes: Axes, histograms: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    for (column, histogram), color in zip(histograms.items(), (BLUE, ORANGE), strict=False):
        axes.stairs(histogram["counts"], histogram["edges"], fill=True, alpha=0.6, color=color, label=column)
    _set_log_x_axis(axes)
    axes.set(xlabel="characters", ylabel="rows")
    axes.figure.legend(loc="outside upper right", ncols=2)


@render_as_svg
def plot_loss_curves(axes: Axes, phase: Mapping[str, Any]) -> None:
    axes.plot(*_get_series(phase["curve"], "loss"), color=GREY, label="training")
    validations = list(phase["validations"])
    if phase["start"]:
        validations.insert(0, {"step": 0} | phase["start"])
    if validations:
        axes.plot(*_get_series(validations, "loss"), "o-", color=BLUE, label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.legend(loc="outside upper right", ncols=2)


@render_as_svg
def plot_validation_ndcg(axes: Axes, phase: Mapping[str, Any]) -> None:
    axes.plot(*_get_series(phase["validations"], "ndcg_at_10"), "o-", color=BLUE, label="checkpoints")
    if phase["start"]:
        axes.axhline(phase["start"]["ndcg_at_10"], color=GREY, linestyle="--", label="before training")
    axes.set(xlabel="step", ylabel="validation nDCG@10")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.legend(loc="outside upper right", ncols=2)


@render_as_svg
def plot_confidence_intervals(
    axes: Axes, results: Mapping[str, Mapping[str, float]], details: Mapping[str, Any]
) -> None:
    metric = details["metric"]
    positions = _set_category_y_axis(axes, list(results))
    for position, (system, metrics) in zip(positions, results.items(), strict=True):
        color = BLUE if system in ("trained", "blended") else GREY
        if interval := details["intervals"][system]:
            lower_bound, upper_bound = interval
            axes.hlines(position, max(lower_bound, 0), min(upper_bound, 1), color=color, linewidth=3)
        axes.plot(metrics[metric], position, "o", color="black")
    axes.axvline(
        details["best_possible"][metric], color=ORANGE, linestyle="--", label="the best that the candidates allow"
    )
    axes.set_xlabel(f"{format_metric_name(metric)}, with its 95% interval")
    axes.figure.legend(loc="outside upper right")


@render_as_svg
def plot_metric_by_throughput(
    axes: Axes, results: Mapping[str, Mapping[str, float]], details: Mapping[str, Any]
) -> None:
    metric = details["metric"]
    # A throughput that was rounded to 0 cannot be shown on a logarithmic axis.
    throughputs = {system: max(throughput, 0.5) for system, throughput in details["pairs_per_second"].items()}
    for (system, throughput), marker in zip(throughputs.items(), itertools.cycle(MARKERS), strict=False):
        # Matplotlib hides a label that starts with an underscore, hence the leading space.
        axes.plot(throughput, results[system][metric], marker, markersize=8, label=f" {system[:MAX_LABEL_CHARACTERS]}")
    axes.axhline(results["first_stage"][metric], color=GREY, linestyle="--", label=" first stage")
    _set_log_x_axis(axes)
    x_limits = (min(throughputs.values()) / 3, max(throughputs.values()) * 3)
    axes.set(xlabel="pairs a second", ylabel=format_metric_name(metric), xlim=x_limits)
    axes.margins(y=0.2)
    axes.figure.legend(loc="outside upper right", ncols=4)
