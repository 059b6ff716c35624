"""Report several tables side by side. Colour only repeats what the marks say."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise, zip_longest
from statistics import geometric_mean

from rich.console import Group, RenderableType

from reports.conditions import LABELS, describe_origin, label_and_unit
from reports.curves import Curves
from reports.gate_lines import Cell, Line, gate_lines, groups, types_of
from reports.layout import Columns, grid, literal, section
from reports.summary import HEADLINE_BATCH, grouped_crossovers, model_gains
from reports.text import joined
from search_spaces.records.comparison import Comparison
from search_spaces.records.table import Table

_MAX_CURVES = 6
_FEW_LINES = 12
_TYPES_WIDTH = 16
_FIRST_FACTS = ("origin", "revision", "rules changed", "of those, verified", "gain over default", "lowest gain")
_LEGEND = (
    "! the values differ    m measured    i imported    d default, not confirmed",
    "* changed from default    n batch    a, b@N: a below N rows, b from there on",
)


def comparison(compared: Comparison, *, is_full: bool = True) -> RenderableType:
    """Show where the tables differ and what that costs, and with `is_full` every value and crossover."""
    lines = {gates: gate_lines(compared.tables, gates) for gates in groups(compared.tables)}
    answer = [
        *_heading(compared),
        "",
        _figures(compared, is_full),
        _differences(lines),
        *_stale(compared, lines),
        *_swaps(compared),
    ]
    if not is_full:
        return Group(*answer, "", literal("--full shows every value and crossover."))
    gates = (_gate(compared, names, own) for names, own in lines.items() if own)
    return Group(*answer, section("Gates", *map(literal, _LEGEND)), *gates, *_crossovers(compared))


def _differences(lines: Mapping[tuple[str, ...], Sequence[Line]]) -> Group:
    types = {gates: dict.fromkeys(types_of(line, own) for line in own if line.differs) for gates, own in lines.items()}
    differing = [literal(f"{' x '.join(gates)}: {' '.join(names)}") for gates, names in types.items() if names]
    return section("Gates whose values differ, with the types", *(differing or [literal("None.")]))


def _heading(compared: Comparison) -> Iterator[RenderableType]:
    for name, table, source in zip(compared.names, compared.tables, compared.sources, strict=True):
        yield literal(f"{name}: ", "bold") + literal(f"{table.device}, from {source}")
    if len({(table.backend, table.kernels) for table in compared.tables}) > 1:
        yield literal("These tables are for different kernels, and each holds only for its own.", "yellow")
    yield from map(literal, compared.notes)


def _figures(compared: Comparison, is_full: bool) -> Columns:
    columns = list(map(_facts, compared.tables, map(compared.bandwidth_shares.get, compared.names)))
    titles = dict.fromkeys(title for column in columns for title in column if is_full or title in _FIRST_FACTS)
    rows = [[title, *(column.get(title) or "-" for column in columns)] for title in titles]
    rows = [row for row in rows if set(row[1:]) != {"-"}]
    return Columns([["", *compared.names], *rows], labels=1)


def _facts(table: Table, bandwidth_share: float | None) -> dict[str, str]:
    gains = model_gains(table)
    # Not every tune has timed prompts, so the gain that devices are compared by leaves them out.
    usual = [each for each in gains if max(each.by_batch) <= HEADLINE_BATCH or not table.is_llama] or gains
    verified = sum(rule.verified for rule in table.changed)
    conditions = dict.fromkeys(LABELS, "") | {name: str(value) for name, value in table.conditions.items()}
    return {
        "origin": describe_origin(table.origin),
        "date": table.date,
        "architecture": table.arch,
        "kernels": table.kernels,
        "revision": table.revision,
        "driver": table.driver,
        "rules changed": "" if table.origin == "shipped" else f"{len(table.changed)} of {len(table.rules)}",
        "of those, verified": str(verified) if table.changed and table.is_llama else "",
        "gain over default": f"{geometric_mean(each.overall for each in usual):.3f}" if gains else "",
        "lowest gain": f"{min(each.worst.gain for each in gains):.3f}" if gains else "",
        "noise floor": "" if table.noise_floor is None else f"{table.noise_floor:.2%}",
        "share of bandwidth": "" if bandwidth_share is None else f"{bandwidth_share:.0%} at n=1",
    } | {joined(", ", *label_and_unit(name)): value for name, value in conditions.items()}


def _stale(compared: Comparison, lines: Mapping[tuple[str, ...], Sequence[Line]]) -> Iterator[Group]:
    """Compare each run of a device with its next run in the list, and name the gates whose values changed."""
    order = sorted(range(len(compared.tables)), key=lambda index: compared.tables[index].device)
    for old, new in pairwise(order):
        before, after = compared.tables[old], compared.tables[new]
        if (before.device, before.kernels) != (after.device, after.kernels):
            continue
        parts = [
            f"{field}: {getattr(before, field) or 'unknown'} -> {getattr(after, field) or 'unknown'}"
            for field in ("revision", "digest", "driver", "compiler")
            if getattr(before, field) != getattr(after, field)
        ] or ["The source, the driver and the compiler are the same."]
        stale = []
        for gates, own in lines.items():
            moved = (line for line in own if line._replace(cells=(line.cells[old], line.cells[new])).differs)
            if types := dict.fromkeys(name or "other types" for line in moved for name in line.types):
                stale.append(f"Stale: {' x '.join(gates)} for {', '.join(types)}")
        title = f"From {compared.names[old]} to {compared.names[new]}"
        yield section(title, *map(literal, parts + (stale or ["No gate is stale."])))


def _swaps(compared: Comparison) -> Iterator[Group]:
    if compared.swaps:
        rows = []
        for swap in compared.swaps:
            figures = f"{swap.worst:.3f}", f"{swap.speed:.3f}", f"{swap.covered:.0%}"
            rows.append([swap.device, swap.table_of, swap.worst_at if swap.worst < 0.9995 else "", *figures])
        yield section(
            "Speed with another device's table, relative to the device's own",
            grid(["device", "table of", "loses most on", "worst", "mean", "timed"], rows, right=3),
            literal("Estimated from the share of the work that the device timed both ways."),
        )


def _gate(compared: Comparison, gates: Sequence[str], lines: Sequence[Line]) -> Group:
    """List a gate group's values. A long list leaves out the batches at which all tables keep the same default."""
    shown = [line for line in lines if not line.when or line.differs or any(e and e.changed for e in line.cells)]
    shown = shown if len(lines) > _FEW_LINES and shown else list(lines)
    rows = [["", "type", "when" if any(line.when for line in shown) else "", *compared.names]]
    for types, own in groupby(shown, lambda line: types_of(line, lines)):
        names = textwrap.wrap(types, _TYPES_WIDTH, break_long_words=False)
        for name, line in zip_longest(names, own):
            cells = map(_cell, line.cells) if line else [""] * len(compared.names)
            rows.append(["!" if line and line.differs else "", name or "", line.when if line else "", *cells])
    marked = frozenset(index for index, row in enumerate(rows) if row[0])
    rest = [literal("In the cases not listed, all keep the same default value.")] * (len(shown) < len(lines))
    return section(" x ".join(gates), Columns(rows, labels=3, marked=marked), *rest)


def _cell(cell: Cell | None) -> str:
    return f"{cell.value} {describe_origin(cell.origin)[0]}{'*' * cell.changed}" if cell else "-"


def _crossovers(compared: Comparison) -> Iterator[Group]:
    if sum(bool(table.crossovers) for table in compared.tables) > _MAX_CURVES:
        yield Group("", literal(f"Name at most {_MAX_CURVES} tuned devices to see their crossover curves."))
        return
    grouped = grouped_crossovers(dict(zip(compared.names, compared.tables, strict=True)))
    for (gate, family, other), crossovers in grouped.items():
        if timed := [(name, each) for name, each in crossovers if each.speedup]:
            yield section(f"Crossover for {gate}: speed of {family} over {other}", Curves(timed))
    if grouped:
        yield Group("", literal("Curves span half to twice the speed; | marks where the faster kernel changes."))
