"""Show why a gate has its values."""

from collections.abc import Iterator

from rich.console import Group

from reports import terminal
from reports.layout import grid, literal, section
from reports.summary import describe_gain
from reports.whole_models import describe_model, describe_test
from search_spaces.records.explanation import Explanation
from search_spaces.records.table import describe_value, describe_when


def explanation(explained: Explanation) -> Group:
    table = explained.table
    heading = [literal(f"{' and '.join(gate.name for gate in explained.gates)} on {table.device}", "bold")]
    heading += [literal(gate.about) for gate in explained.gates if gate.about]
    return Group(
        *heading, section("Where it lives", *map(literal, explained.places)), *terminal.gate_sections(table),
        *_untuned(explained), *_timings(explained), *terminal.crossover_sections(table), *_verified(explained),
    )  # fmt: skip


def _untuned(explained: Explanation) -> Iterator[Group]:
    table = explained.table
    for gate in explained.gates if not table.rules else ():
        why = table.skipped.get(gate.name, "this table's tune did not time it")
        defaults = [each for each in table.settings if each.gate == gate.name]
        rows = [[each.type or "all", describe_when(each.when), describe_value(each.value)] for each in defaults]
        yield section(f"{gate.name} keeps its defaults, since {why}", grid(["type", "when", "default"], rows))


def _timings(explained: Explanation) -> Iterator[Group]:
    rows = [
        [
            each.type, describe_when(each.when), each.value + " *" * each.is_chosen, f"{each.default_us:.1f}",
            f"{each.tuned_us:.1f}", describe_gain(each.gain, each.interval), each.blocked_by,
        ]
        for each in explained.alternatives
    ]  # fmt: skip
    if rows:
        yield section(
            "The chosen value (*) and the best others, on the cases that each changes",
            grid(["type", "when", "value", "us before", "us after", "gain", "blocked by"], rows),
            literal("These are from the rounds that chose. A rule's own gain is from the rounds that confirmed it."),
        )


def _verified(explained: Explanation) -> Iterator[Group]:
    table = explained.table
    rows = [
        [describe_model(model), describe_test(each), describe_gain(each.gain, each.interval)]
        for model in table.whole_models
        for each in model.speedups
    ]
    if rows:
        yield section(
            "Whole-model tests that it changes, timed with the whole table", grid(["model", "test", "speedup"], rows)
        )
    elif table.changed and table.backend == "llama-cuda":
        yield Group("", literal("No whole-model test has reached it; run `gatetune verify`."))
