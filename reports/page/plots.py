"""Draw figures as inline SVG. Labels stay text, so that the browser renders them and a reader can search them."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from statistics import geometric_mean
from typing import ParamSpec

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from reports.summary import is_other_ops
from reports.text import joined, printable
from search_spaces.models.scenarios import MICRO_BATCHES
from search_spaces.records.table import Crossover, Interval, Rule, Table, describe_value, describe_when
from search_spaces.records.verification import ModelResult
from search_spaces.weight_types import in_ggml_order

_P = ParamSpec("_P")
# Okabe and Ito's colours, which colour-blind readers can tell apart. Each line has its own marker too.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gatetune",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.formatter.useoffset": False,
}
_WIDTH_IN = 11.0
_PANELS_A_ROW = 4
# The batch axis is logarithmic if the largest batch is over this many times the number of batches.
_SPARSE = 8


def _as_svg(draw: Callable[_P, Figure]) -> Callable[_P, Markup]:
    """Make a drawing function return SVG that is the same on every run, whatever the user's matplotlibrc says."""

    @wraps(draw)
    def svg(*args: _P.args, **kwargs: _P.kwargs) -> Markup:
        text = io.StringIO()
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser's fonts draw the text, not matplotlib's.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*args, **kwargs).savefig(text, format="svg", metadata=metadata, bbox_inches="tight")
        # Group ids start at 1 in every figure, so they would clash in one page. Other ids are hashes of their content.
        return Markup(re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :]))

    return svg


def mean_gains(table: Table) -> dict[tuple[str, int], float]:
    """Return the geometric mean of the models' gains at each type and batch."""
    by_key = defaultdict(list)
    for each in table.gains:
        by_key[each.quant, each.batch].append(each.gain)
    return {key: geometric_mean(gains) for key, gains in by_key.items()}


@_as_svg
def gain_map(table: Table, limit: float) -> Figure:
    """Draw the gains by type and batch. Colours run from 1 / `limit` to `limit`, so that maps can share a scale."""
    gains = mean_gains(table)
    types, batches = in_ggml_order(name for name, _ in gains), sorted({batch for _, batch in gains})
    column_in = max(0.43, 0.09 * max(len(_size(batch)) for batch in batches))
    figure = Figure(figsize=(column_in * len(batches), 0.27 * len(types)))
    axes = figure.add_axes((0, 0, 1, 1))
    shades = [[math.log(gains.get((name, batch), math.nan), limit) for batch in batches] for name in types]
    axes.pcolormesh(shades, cmap="RdBu", vmin=-1.15, vmax=1.15, edgecolors="white", linewidth=1)
    for (name, batch), gain in gains.items():
        row, column = types.index(name), batches.index(batch)
        colour = "white" if abs(shades[row][column]) > 0.65 else "#222222"
        axes.text(column + 0.5, row + 0.5, f"{gain:.2f}", ha="center", va="center", color=colour, in_layout=False)
    labels = ["other ops" if is_other_ops(table, name) else _label(name) for name in types]
    axes.set_xticks([index + 0.5 for index in range(len(batches))], map(_size, batches))
    axes.set_yticks([index + 0.5 for index in range(len(types))], labels)
    axes.set(xlabel="batch", frame_on=False, ylim=(len(types), 0))
    axes.tick_params(length=0)
    return figure


@_as_svg
def crossover_plot(crossovers: Sequence[tuple[str, Crossover]], devices: Mapping[str, Table]) -> Figure:
    """Draw one pair of kernel families, with a panel for each type and a line for each device."""
    figure, panels = _panels(in_ggml_order(each.label for _, each in crossovers), crossovers[0][1].dimension)
    lines = {}
    for name, each in crossovers:
        points = ((batch, speedup, each.intervals.get(batch)) for batch, speedup in each.speedup.items())
        lines[name] = _curve(panels[each.label], list(devices).index(name), points)
        _mark_cutoffs(panels[each.label], devices[name], each, lines[name])
    batches = {batch for _, each in crossovers for batch in each.speedup}
    if max(batches, default=0) > _SPARSE * len(batches):
        ticks = sorted(batches)[:: math.ceil(len(batches) / 5)]
        for axes in panels.values():
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, map(_size, ticks))
            axes.xaxis.set_minor_locator(NullLocator())
    if len(devices) > 1:
        labels = [_label(name) for name in lines]
        figure.legend(lines.values(), labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    return figure


@_as_svg
def rule_plot(rules: Sequence[Rule]) -> Figure:
    """Draw the gain and interval of each rule that has a gain."""
    measured = [(rule, rule.gain) for rule in rules if rule.gain is not None]
    figure = Figure(figsize=(0.6 * _WIDTH_IN, 0.19 * (len(measured) + 1)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.axvline(1, color="#888888", linewidth=0.8)
    rows, gains = range(len(measured)), [gain for _, gain in measured]
    lows, highs = zip(*(rule.interval or (gain, gain) for rule, gain in measured), strict=True)
    axes.hlines(rows, lows, highs, color="#222222", linewidth=1.2, zorder=3)
    axes.plot(gains, rows, "o", color=_COLOURS[2], markersize=5)
    axes.set_yticks(rows, [_label(_describe_rule(rule), 80) for rule, _ in measured])
    axes.set(xlabel="gain over default", ylim=(len(measured), -1), axisbelow=True)
    axes.grid(color="#eeeeee")
    return figure


@_as_svg
def whole_model_plot(results: Sequence[ModelResult]) -> Figure:
    """Draw each model's speedup in the prompt test, by batch."""
    names = (f"{each.model} {each.quant}" if each.layers else each.model for each in results)
    figure, panels = _panels([f"{number}. {name}" for number, name in enumerate(names, 1)])
    for axes, result in zip(panels.values(), results, strict=True):
        _curve(axes, 0, ((each.batch, each.gain, each.interval) for each in result.speedups if each.test == "prompt"))
        if max(each.batch for each in result.speedups) > MICRO_BATCHES[0]:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
    return figure


def _panels(titles: Sequence[str], dimension: str = "batch") -> tuple[Figure, dict[str, Axes]]:
    rows = math.ceil(len(titles) / _PANELS_A_ROW)
    figure = Figure(figsize=(_WIDTH_IN, 1.75 * rows))
    grid = figure.add_gridspec(
        rows, _PANELS_A_ROW, left=0.04, right=1, bottom=0.1 / rows, top=1 - 0.12 / rows, hspace=0.5, wspace=0.26
    )
    panels = {title: figure.add_subplot(grid[index]) for index, title in enumerate(titles)}
    for index, (title, axes) in enumerate(panels.items()):
        # A title with a fixed height spares matplotlib from measuring every tick to place it.
        axes.set_title(_label(title, 36), loc="left", fontweight="bold", y=1)
        axes.set_xlabel(dimension if index + _PANELS_A_ROW >= len(titles) else "")
        axes.axhline(1, color="#888888", linewidth=0.8, linestyle="--")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return figure, panels


def _size(batch: int) -> str:
    """Shorten a number for a tick label: 4096 becomes 4Ki, and 3000000 becomes 3M."""
    units = ((1 << 30, "Gi"), (10**9, "G"), (1 << 20, "Mi"), (10**6, "M"), (1 << 10, "Ki"), (1000, "k"))
    return next((f"{batch // size}{unit}" for size, unit in units if batch % size == 0), str(batch))


def _curve(axes: Axes, index: int, points: Iterable[tuple[int, float, Interval | None]]) -> Line2D:
    ordered = sorted(points, key=lambda point: point[0])
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    batches, values = [batch for batch, _, _ in ordered], [value for _, value, _ in ordered]
    if bounded := [(batch, *interval) for batch, _, interval in ordered if interval]:
        at, lows, highs = zip(*bounded, strict=True)
        axes.fill_between(at, lows, highs, color=colour, alpha=0.2, linewidth=0)
        axes.vlines(at, lows, highs, color=colour, linewidth=1)
    return axes.plot(batches, values, color=colour, marker=marker, markersize=3, linewidth=1.1)[0]


def _mark_cutoffs(axes: Axes, table: Table, crossover: Crossover, line: Line2D) -> None:
    """Draw the default and the tuned cutoff between the sizes that they part, if those sizes are in the plot."""
    step = 0.5 if any(gate.kind == "max" for gate in table.gates if gate.name == crossover.gate) else -0.5
    own = (each for each in table.rules if (each.gate, each.type) == (crossover.gate, crossover.type))
    for rule in (rule for rule in own if crossover.speedup and crossover.when.items() <= rule.when.items()):
        for value, pattern in {rule.value: "-", rule.shipped: ":"}.items():
            if max(min(crossover.speedup) - 1, 0) < int(value) + step < max(crossover.speedup) + 1:
                axes.axvline(int(value) + step, color=line.get_color(), linestyle=pattern, linewidth=1)


def _describe_rule(rule: Rule) -> str:
    where = joined(", ", rule.type, describe_when(rule.when))
    return f"{rule.gate} {rule.default_text} → {describe_value(rule.value)}" + f" ({where})" * bool(where)


def _label(text: str, most: int = 48) -> str:
    """Shorten a long name in the middle, since similar names often differ only at the end."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
