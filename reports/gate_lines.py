"""Line up several tables' values for one gate group, so that each line covers the same cases in all of them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product
from typing import NamedTuple

from search_spaces.records.results import Origin
from search_spaces.records.table import Rule, Table, describe_value, describe_when
from search_spaces.space import AXES, Axis, Range, Setting, When, holds
from search_spaces.weight_types import in_ggml_order
from search_spaces.work import Case


class Cell(NamedTuple):
    """One table's entry in a line. The value `4, 2@3072` means 4 below 3072 rows and 2 from there on."""

    value: str
    origin: Origin
    changed: bool


class Line(NamedTuple):
    """A table that lacks the gates has None for its cell. An empty type stands for all types that no line names."""

    types: tuple[str, ...]
    when: str
    cells: tuple[Cell | None, ...]

    @property
    def differs(self) -> bool:
        return len({cell.value for cell in self.cells if cell}) > 1


def groups(tables: Iterable[Table]) -> list[tuple[str, ...]]:
    """Return the names of all the tables' gates, with one tuple for each gate group."""
    members: dict[str, list[str]] = {}
    for gate in {gate.name: gate for table in tables for gate in table.gates}.values():
        members.setdefault(gate.knob or gate.name, []).append(gate.name)
    return [tuple(names) for names in members.values()]


def gate_lines(tables: Sequence[Table], gates: Sequence[str]) -> list[Line]:
    """Return a gate group's lines. Neighbouring batches with equal values share a line, and so do equal types."""
    own = [[each for each in (*table.settings, *table.rules) if each.gate in gates] for table in tables]
    named = in_ggml_order(each.type for settings in own for each in settings if each.type)
    types: dict[tuple[tuple[str, tuple[Cell | None, ...]], ...], list[str]] = {}
    for name in (*named, ""):
        of_type = [[each for each in settings if each.type in (None, name)] for settings in own]
        types.setdefault(tuple(_by_case(tables, of_type, gates)), []).append(name)
    return [
        Line(("",) if "" in names else tuple(names), when, cells)
        for lines, names in sorted(types.items(), key=lambda item: "" in item[1])
        for when, cells in lines
        if any(cells)
    ]


def types_of(line: Line, lines: Sequence[Line]) -> str:
    return " ".join(line.types) or ("other" if any(each.types != ("",) for each in lines) else "all")


def _by_case(
    tables: Sequence[Table], own: Sequence[Sequence[Setting]], gates: Sequence[str]
) -> Iterator[tuple[str, tuple[Cell | None, ...]]]:
    """Yield the lines for each combination of the further dimensions' ranges."""
    every = [each for settings in own for each in settings]
    further = sorted({axis for each in every for axis in each.when} - set(AXES))
    for spans in product(*(_ranges(every, axis) for axis in further)):
        when: When = dict(zip(further, spans, strict=True))
        case = Case("", "", 0, 0, 1).with_dimensions(**{axis: low for axis, (low, _) in when.items()})
        yield from _by_batch(tables, own, gates, case, when)


def _by_batch(
    tables: Sequence[Table], own: Sequence[Sequence[Setting]], gates: Sequence[str], case: Case, further: When
) -> Iterator[tuple[str, tuple[Cell | None, ...]]]:
    every = [each for settings in own for each in settings]
    batches = _ranges(every, "batch")

    def at_each_batch(experts: Range) -> list[tuple[Cell | None, ...]]:
        cases = (case._replace(batch=batch or 1, experts=experts[0] or 1) for batch, _ in batches)
        return [tuple(_cell(t.origin, s, gates, each) for t, s in zip(tables, own, strict=True)) for each in cases]

    for by_batch, same in groupby(_ranges(every, "experts"), at_each_batch):
        experts = list(same)
        for cells, run in groupby(zip(batches, by_batch, strict=True), lambda pair: pair[1]):
            ranges = [span for span, _ in run]
            spans: When = {"batch": (ranges[0][0], ranges[-1][1]), "experts": (experts[0][0], experts[-1][1])}
            when = describe_when({axis: span for axis, span in spans.items() if span != (1, None)} | further)
            yield when.replace("batch ", "n="), cells


def _ranges(settings: Iterable[Setting], axis: Axis) -> list[Range]:
    """Cut the axis into ranges inside which no setting starts or stops."""
    spans = {each.when[axis] for each in settings if axis in each.when}
    if names := sorted(span for span in spans if isinstance(span[0], str)):
        return names
    first = 1 if axis in AXES else 0
    starts = sorted({first, *(low for low, _ in spans if low), *(high + 1 for _, high in spans if high is not None)})
    return list(zip(starts, [*(start - 1 for start in starts[1:]), None], strict=True))


def _cell(origin: Origin, settings: Sequence[Setting], gates: Sequence[str], case: Case) -> Cell | None:
    steps: list[tuple[int | None, str]] = []
    verdicts = set()
    for rows, _ in _ranges(settings, "rows"):
        at = case._replace(rows=rows or 1)
        matching = [each for each in settings if holds(each.when, at)]
        values = {each.gate: _value_text(each) for each in reversed(matching)}
        if not values:
            return None
        value = "x".join(values.get(gate, "-") for gate in gates)
        steps += [] if steps and steps[-1][1] == value else [(rows, value)]
        verdicts |= {each.verdict for each in matching if isinstance(each, Rule)}
    text = ", ".join([steps[0][1], *(f"{value}@{rows}" for rows, value in steps[1:])])
    return Cell(text, origin if verdicts & {"changed", "kept"} else "shipped", "changed" in verdicts)


def _value_text(setting: Setting) -> str:
    is_certain = setting.by_cols is None or (isinstance(setting, Rule) and setting.verdict == "changed")
    return describe_value(setting.value) if is_certain else f"({describe_value(setting.value)} or {setting.by_cols})"
