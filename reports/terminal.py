"""Report one table in 80 columns. Colour only repeats what the words say."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from reports import overview, summary, whole_models
from reports.conditions import describe_conditions
from reports.layout import aligned, figure_grids, literal, section
from reports.text import joined, printable
from search_spaces.records.table import Rule, Table, describe_value, describe_when

_WIDTH = 80
# The brief report lists at most this many failed variants, and only the changed rules of a table with more rules.
_BRIEF_FAILURES, _BRIEF_RULES = 8, 24
# The first screen of a report has at most this many lines of changes, notes and gates by importance.
_ANSWER_LINES, _ANSWER_NOTES, _IMPORTANT_GATES = 14, 2, 6
_WHEN_WIDTH = 16
_STYLES = {"changed": "green", "undecided": "yellow", "masked": "dim", "kept": ""}


def report(table: Table, source: str = "") -> Group:
    """Show all that a table holds."""
    sections = chain(
        gate_sections(table), _undecided(table), crossover_sections(table), _problems(table), _gains(table)
    )
    return Group(*_heading(table, source), *_importances(table), *sections, *whole_models.sections(table, _WIDTH))


def answer(table: Table, source: str = "", db: str | None = None, *, is_complete: bool = False) -> Group:
    """Show one screen: the gains, the changes that are worth most, and the next command."""
    conditions = describe_conditions(table, source)
    driver = f", driver {table.driver}" if table.driver else ""
    heading = [
        literal(f"{table.device} ({table.arch}{driver})", "bold"),
        literal(f"{conditions['Kernels']}; {conditions['Origin']}"),
    ]
    gains = (section(title, *figure_grids(rows, _WIDTH)) for title, rows in overview.gain_tables(table))
    what, command = overview.next_step(table, db)
    rest = [] if is_complete else [literal("--full shows every rule, and `gatetune explain DEVICE GATE` says why.")]
    return Group(
        *heading, *map(literal, table.notes[:_ANSWER_NOTES]), *gains, *map(literal, whole_models.remarks(table)),
        *_largest_changes(table), *_importances(table, 1), "", literal(overview.status(table)),
        *map(literal, summary.describe_undecided(table)[1:]),
        *rest, literal(f"Next: {what.lower()}."), _unwrapped(command),
    )  # fmt: skip


def _largest_changes(table: Table) -> Iterator[Group]:
    changes = overview.changes_by_worth(table)
    rows, notes = [overview.change_titles(table)], []
    for change in changes[:_ANSWER_LINES]:
        gate, weight_type, when, *rest = change.cells(table)
        # A long condition goes on a line of its own, so that it does not widen every row.
        is_long = len(_short(when)) > _WHEN_WIDTH
        rows.append([gate, weight_type, "below" if is_long else _short(when), *rest])
        notes.append(joined("; ", _short(when) * is_long, change.rules[0].reason))
    title, *lines = aligned(rows, gap=1)
    shown: list[RenderableType] = []
    count = used = 0
    for line, note in zip(lines, notes, strict=True):
        used += len(textwrap.wrap(line, _WIDTH)) + len(textwrap.wrap(note, _WIDTH - 4))
        if count and used > _ANSWER_LINES:
            break
        shown += [literal(line, "green"), *([_indented(note)] if note else [])]
        count += 1
    if more := len(changes) - count:
        shown.append(literal(f"and {more} more"))
    if extra_mib := max((rule.extra_mib or 0 for rule in table.changed), default=0):
        shown.append(literal(f"These rules need up to {extra_mib} MiB more temporary memory."))
    if changes:
        yield section("Changes, by their gain where they apply", literal(title, "underline"), *shown)


def _importances(table: Table, most: int | None = None) -> Iterator[Group]:
    lines = [
        literal(
            f"{name}: " + ", ".join(f"{gate} {share:.0%}" for gate, share in list(shares.items())[:_IMPORTANT_GATES])
        )
        for name, shares in list(table.importances.items())[:most]
    ]
    if lines:
        yield section("Which gates mattered, by Optuna's importances", *lines)


def _short(when: str) -> str:
    return when.replace("batch ", "n=").replace(", rows", " rows")


def _indented(text: str) -> Padding:
    return Padding(literal(text, "dim"), (0, 0, 0, 4), expand=False)


def _unwrapped(command: str) -> Segments:
    return Segments([Segment(printable(command)), Segment.line()])


def brief(table: Table, db: str | None = None) -> Group:
    """Show the changes and the gains at the end of a tune. `db` is the tune's `--db`, without its password."""
    command = shlex.join(["gatetune", "export", "--format", "header", *(["--db", db] if db else []), "-o", "gates.h"])
    hint: list[RenderableType] = ["", literal("Write the table as C with:"), _unwrapped(command)]
    return Group(
        *_heading(table),
        *gate_sections(table, len(table.rules) > _BRIEF_RULES),
        *_problems(table, _BRIEF_FAILURES),
        *_gains(table),
        *_importances(table),
        *_undecided(table),
        *([] if table.is_llama else hint),
    )


def verification(table: Table) -> Group:
    """Show the whole-model results at the end of `verify`, and which rules they confirmed or withdrew."""
    withdrawn = [rule for rule in table.rules if rule.reason.startswith("withdrawn")]
    verified = sum(rule.verified for rule in table.changed)
    kernel_only = len(table.changed) - verified
    lines = (literal(f"{rule.gate} {rule.type} {describe_when(rule.when)}: {rule.reason}", "red") for rule in withdrawn)
    counts = literal(f"Rules: {verified} verified, {kernel_only} kernel-only, {len(withdrawn)} withdrawn.")
    return Group(*_heading(table), *whole_models.sections(table, _WIDTH), *lines, counts)


def _heading(table: Table, source: str = "") -> Iterator[Text]:
    driver = f", driver {table.driver}" if table.driver else ""
    yield literal(f"{table.device} ({table.arch}{driver})", "bold")
    yield from (literal(f"{title}: {line}") for title, line in describe_conditions(table, source).items())
    yield from map(literal, table.notes)


def gate_sections(table: Table, changed_only: bool = False) -> Iterator[Group]:
    for gate in table.gates:
        rules = [rule for rule in (table.changed if changed_only else table.rules) if rule.gate == gate.name]
        if rules:
            yield section(gate.name, *_rule_lines(table, rules))


def _undecided(table: Table) -> Iterator[Group]:
    if sentences := summary.describe_undecided(table):
        yield Group("", *(literal(sentence, _STYLES["undecided"]) for sentence in sentences))


def _rule_lines(table: Table, rules: Sequence[Rule]) -> Iterator[RenderableType]:
    """Yield a line for each rule. Its reason goes below it, since it would not fit beside it."""
    rows = [["type", "when", "default", "tuned", "gain (95% interval)", "verdict"]]
    for rule in rules:
        weight_type, when, default, tuned, gain = summary.rule_cells(rule)
        when, gain = _short(when), gain if rule.verdict == "changed" else ""
        rows.append([weight_type, when, default, tuned, gain, summary.describe_verdict(table, rule)])
    lines = aligned(rows)
    if max(map(len, lines)) > _WIDTH:
        lines = aligned(rows, gap=1)
    yield literal(lines[0], "underline")
    for rule, line in zip(rules, lines[1:], strict=True):
        yield literal(line, _STYLES[rule.verdict])
        if reason := _reason(rule):
            yield _indented(reason)


def _reason(rule: Rule) -> str:
    if rule.verdict == "changed" or rule.tried is None:
        return joined("; ", rule.reason, summary.describe_memory(rule))
    if rule.tried == rule.shipped:
        return ""  # Only another gate of the group was changed, and that gate's rule reports it.
    tried = joined(", ", f"tried {describe_value(rule.tried)}", summary.describe_gain(rule.gain, rule.interval))
    return joined(": ", tried, rule.reason)


def _figures(by_batch: Mapping[int, float], batches: Sequence[int]) -> list[str]:
    return [f"{by_batch[batch]:.2f}" if batch in by_batch else "" for batch in batches]


def crossover_sections(table: Table) -> Iterator[Group]:
    kinds = {gate.name: gate.kind for gate in table.gates}
    for (gate, family, other), crossovers in summary.grouped_crossovers({"": table}).items():
        batches = sorted({batch for _, each in crossovers for batch in each.speedup})
        is_max = kinds.get(gate) == "max"
        rows = [["type", *map(str, batches), *["wins to"] * is_max]]
        for _, each in crossovers:
            rows.append([each.label, *_figures(each.speedup, batches), *[str(each.last_win)] * is_max])
        title = f"Crossover for {gate}: speed of {family} over {other}, by {crossovers[0][1].dimension}"
        yield section(title, *figure_grids(rows, _WIDTH))


def _problems(table: Table, most: int | None = None) -> Iterator[Group]:
    if table.failures:
        lines = [literal(f"{each.arm}: {each.status} on {each.detail}", "red") for each in table.failures[:most]]
        if more := len(table.failures) - len(lines):
            lines.append(literal(f"and {more} more, which `gatetune report --full` lists"))
        yield section("Variants that failed, and so could not be chosen", *lines)
    elif table.origin == "measured" and not table.switches and table.gains:
        yield Group("", literal("Every variant that ran passed its numerical check."))
    if table.skipped:
        yield section("Skipped", *(literal(f"{gate}: {why}") for gate, why in table.skipped.items()))


def _gains(table: Table) -> Iterator[Group]:
    if summaries := summary.model_gains(table):
        batches = sorted({batch for each in summaries for batch in each.by_batch})
        batches = batches[: summary.HEADLINE_BATCH] if table.is_llama else batches
        rows = [["model", *map(str, batches), "all", "worst"]]
        for model, overall, by_batch, worst in summaries:
            rows.append([model, *_figures(by_batch, batches), f"{overall:.3f}", f"{worst.gain:.3f}"])
        title = "Gain in the timed ops by model and batch, as a geometric mean over types"
        title = "Gain by model and batch" if table.switches or table.origin == "imported" else title
        title = "Gain by batch" if len(summaries) == 1 and not table.is_llama else title
        yield section(title, *figure_grids(rows, _WIDTH))
