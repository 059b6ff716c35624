"""One or more tables as a page that needs no network and no scripts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import chain, groupby, product
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from reports import plots
from reports.conditions import describe_conditions
from reports.summary import describe_gain, describe_model, describe_verdict, model_gains
from reports.text import printable
from search_spaces.space import AXES, Axis, Range, Setting, When
from search_spaces.table import Crossover, Table, describe_when
from search_spaces.weight_types import in_ggml_order
from search_spaces.work import Case, show

# A map of gains that are all noise should look pale.
_LEAST_REACH = 1.1


class _Row(NamedTuple):
    """A gate's value on each device, for cases that no device tells apart."""

    gate: str
    type: str
    when: str
    values: tuple[str | None, ...]

    @property
    def differs(self) -> bool:
        return len(set(self.values) - {None}) > 1


def page(tables: Sequence[Table]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )  # fmt: skip
    environment.filters.update(show=show, when=describe_when, model=describe_model, conditions=describe_conditions)
    template = environment.from_string(files("reports").joinpath("page.html.j2").read_text("utf-8"))
    devices = list(zip(_names(tables), tables, strict=True))
    reach = max([_LEAST_REACH, *(max(g, 1 / g) for table in tables for g in plots.mean_gains(table).values())])
    return template.render(
        devices=devices,
        maps=[(name, Markup(plots.gain_map(table, reach))) for name, table in devices if table.gains],
        crossovers=list(_crossovers(devices)),
        rows=list(_rows(tables)) if len(tables) > 1 else [],
        rule_plot=_rule_plot,
        whole_model_plot=_whole_model_plot,
        describe_gain=describe_gain,
        describe_verdict=describe_verdict,
        model_gains=model_gains,
    )


def _names(tables: Sequence[Table]) -> list[str]:
    """Runs of one device are told apart by their place among the tables."""
    names = [printable(table.device) for table in tables]
    counts = Counter(names)
    return [f"{name} (#{number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]


def _rule_plot(table: Table) -> Markup:
    return Markup(plots.rule_plot(table.changed) if any(rule.gain is not None for rule in table.changed) else "")


def _whole_model_plot(table: Table) -> Markup:
    names = [f"{each.model} {each.quant}" if each.layers else each.model for each in table.whole_models]
    return Markup(plots.whole_model_plot(list(zip(names, table.whole_models, strict=True))))


def _crossovers(
    devices: Sequence[tuple[str, Table]],
) -> Iterator[tuple[tuple[str, str, str], Markup, list[tuple[str, list[Crossover]]]]]:
    """For each gate and pair of routes, the plot and what it shows."""
    for key in dict.fromkeys((c.gate, c.route, c.other) for _, table in devices for c in table.crossovers):
        by_device = [
            (name, [c for c in table.crossovers if (c.gate, c.route, c.other) == key]) for name, table in devices
        ]
        yield key, Markup(plots.crossover_plot(by_device)), by_device


def _rows(tables: Sequence[Table]) -> Iterator[_Row]:
    """Each gate and type, cut wherever a device's value changes."""
    for gate in dict.fromkeys(each.name for table in tables for each in table.gates):
        settings = [[each for each in table.settings if each.gate == gate] for table in tables]
        rules = [rule for table in tables for rule in table.rules if rule.gate == gate]
        named = {each.type for each in chain(rules, *settings)}
        types = in_ggml_order(name for name in named if name)
        for name in [*types, ""]:
            own = [[each for each in one if each.type in (None, name)] for one in settings]
            for when, values in _regions(own, name):
                yield _Row(gate, name or ("other" if types else "all"), describe_when(when), values)


def _regions(settings: Sequence[Sequence[Setting]], name: str) -> Iterator[tuple[When, tuple[str | None, ...]]]:
    """Ranges of cases with each device's value there. Neighbouring batches with the same values are joined."""
    spans = {axis: _spans(axis, (each for own in settings for each in own)) for axis in AXES}
    for rows, cols, experts in product(spans["rows"], spans["cols"], spans["experts"]):
        by_batch = []
        for batch in spans["batch"]:
            case = Case("", name, rows[0] or 0, cols[0] or 0, batch[0] or 1, experts[0] or 0)
            values = tuple(next((show(s.value) for s in own if s.covers(s.gate, case)), None) for own in settings)
            by_batch.append((batch, values))
        for values, group in groupby(by_batch, key=lambda pair: pair[1]):
            batches = [batch for batch, _ in group]
            first, last = batches[0][0], batches[-1][1]
            when: When = {"batch": (first or (1 if last else None), last), "rows": rows, "cols": cols}
            when["experts"] = experts
            yield {axis: span for axis, span in when.items() if span != (None, None)}, values


def _spans(axis: Axis, settings: Iterable[Setting]) -> list[Range]:
    """The axis, cut at both ends of every setting's range."""
    ranges = [each.when[axis] for each in settings if axis in each.when]
    starts = sorted({low for low, _ in ranges if low and low > 1} | {high + 1 for _, high in ranges if high})
    return list(zip([None, *starts], [*(start - 1 for start in starts), None], strict=True))
