"""Rules and tables, which deciding produces and which reports and exports read."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from search_spaces.catalog.switches import VIRTUAL_KERNELS, Switch
from search_spaces.formats import omitted_if
from search_spaces.records.results import Conditions, DeviceAndSource, Origin
from search_spaces.records.verification import ModelResult
from search_spaces.space import Gate, Setting, When, look_up
from search_spaces.work import ALWAYS, Case, Value, show

Verdict = Literal["changed", "kept", "undecided", "masked"]
Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Rule(Setting):
    """The decision on one gate. Unless it is `changed`, the value is the default and the gain is that of `tried`."""

    shipped: Value
    verdict: Verdict
    gain: float | None = None
    interval: Interval | None = None
    # The best other value, and why it was not taken.
    tried: Value | None = None
    reason: str = ""
    # Whether whole models have confirmed the change; if not, it is kernel-only.
    verified: bool = False
    # For a change: the most temporary device memory that any timed case needs beyond what it did, in whole MiB.
    extra_mib: Annotated[int, omitted_if(0)] = 0
    # Whether this rule keeps the default on a case that cannot run the value `tried` of a changed rule.
    is_exception: Annotated[bool, omitted_if(False)] = False

    @property
    def default_text(self) -> str:
        return describe_value(self.shipped) + ("" if self.by_cols is None else f" or {show(self.by_cols)} by cols")


@dataclass(frozen=True, kw_only=True)
class Gain:
    """The default time over the tuned time for one model in one scenario."""

    model: str
    quant: str
    batch: int
    gain: float
    interval: Interval | None = None
    # What tells the scenario from others of this batch size.
    scenario: Annotated[str, omitted_if("")] = ""


@dataclass(frozen=True, kw_only=True)
class Crossover:
    """The speedup of the kernel family `route` over `other` at each size of `dimension`, with both forced to run."""

    gate: str
    type: str
    route: str
    other: str
    speedup: dict[int, float]
    intervals: dict[int, Interval] = field(default_factory=dict)
    dimension: Annotated[str, omitted_if("batch")] = "batch"
    # The cases that were compared, if the cutoff may depend on other dimensions.
    when: Annotated[When, omitted_if({})] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.type} {describe_when(self.when)}".rstrip()

    @property
    def last_win(self) -> int:
        """The `max` cutoff that would be best if there were only these two families; 0 if `route` should never run."""
        best, best_score, score = 0, 1.0, 1.0
        for size, speedup in sorted(self.speedup.items()):
            score *= speedup
            if score >= best_score:
                best, best_score = size, score
        return best


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A variant that was wrong, crashed or hung, and so could not win."""

    type: str
    arm: str
    status: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class Table(DeviceAndSource):
    """A device's rules. Of a gate's rules the first that matches wins; then `shipped`, then `generic`."""

    origin: Origin
    date: str = ""
    rules: tuple[Rule, ...]
    gates: tuple[Gate, ...] = ()
    shipped: tuple[Setting, ...] = ()
    generic: tuple[Setting, ...] = ()
    switches: tuple[Switch, ...] = ()
    types: tuple[str, ...] = ()
    gains: tuple[Gain, ...] = ()
    crossovers: tuple[Crossover, ...] = ()
    failures: tuple[Failure, ...] = ()
    whole_models: tuple[ModelResult, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    # How far two timings of the default differ, as a fraction. It is the median over models and scenarios.
    noise_floor: float | None = None
    conditions: Conditions = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # For a search space file's kernels, by type: each gate's share in what set the fastest variants apart.
    importances: Annotated[dict[str, dict[str, float]], omitted_if({})] = field(default_factory=dict)

    @property
    def is_llama(self) -> bool:
        """Whether the kernels are llama.cpp's. Only those can be verified on whole models."""
        return self.backend != "search-space"

    @property
    def is_real_opencl(self) -> bool:
        """Whether llama.cpp's OpenCL kernels were timed as they run on an Adreno, and not emulated."""
        return (self.backend, self.kernels) == ("llama-opencl", "llama.cpp")

    @property
    def is_virtual(self) -> bool:
        """Whether one card acted as several, which makes the table a trial of the switches and no advice."""
        return self.kernels == VIRTUAL_KERNELS

    @property
    def changed(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.verdict == "changed")

    @property
    def exceptions(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.is_exception)

    @property
    def settings(self) -> tuple[Setting, ...]:
        return (*self.exceptions, *self.changed, *self.shipped, *self.generic)

    def value(
        self, gate: str, type: str, *, batch: int = 1, rows: int = 0, cols: int = 0, experts: int = 0, **more: int | str
    ) -> Value:
        """Return the gate's value on this device for a case. Give further dimensions by name, as in `depth=8192`."""
        known = {axis for each in self.gates for axis in (*each.per, each.dimension)}
        known.update(axis for rule in self.exceptions for axis in rule.when)
        if unknown := more.keys() - known:
            raise TypeError(f"no gate of this table has a dimension called {min(unknown)!r}; check its spelling")
        return look_up(self.settings, gate, Case("", type, rows, cols, batch, experts).with_dimensions(**more))


def describe_value(value: Value) -> str:
    return "no limit" if value == ALWAYS else show(value)


def describe_when(when: When) -> str:
    """Write a condition in words, such as `batch 4-8, rows 2048+`."""
    return ", ".join(f"{axis} {_describe_range(*ends)}" for axis, ends in when.items())


def _describe_range(low: int | str | None, high: int | str | None) -> str:
    if high is None:
        return f"{low or 0}+"
    return f"<={high}" if low is None else f"{low}" if low == high else f"{low}-{high}"
