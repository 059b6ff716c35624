"""Gates, kernel families, and the search space that holds them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import GetPydanticSchema

from search_spaces.catalog.switches import Switch
from search_spaces.errors import InputError
from search_spaces.formats import omitted_if
from search_spaces.work import Case, Value, Variant

# The name of a dimension. Headers and CSV list those of `AXES` first, in this order.
Axis = str
AXES = ("batch", "rows", "cols", "experts")
# Both ends are included, and None is an open end.
Range = tuple[int | None, int | None]
# A condition gives an ordered dimension a range, and a categorical one its value as both ends.
When = dict[Axis, Annotated[tuple[Any, Any], GetPydanticSchema(lambda _, schema: schema(Range | tuple[str, str]))]]
MAX_GROUP_OPTIONS = 100_000


def holds(when: When, case: Case) -> bool:
    """Return whether the case meets every part of the condition."""
    for axis, (low, high) in when.items():
        at = case.dimension(axis)
        if isinstance(at, str) or isinstance(low, str):
            if at != low:
                return False
        elif (low is not None and at < low) or (high is not None and at > high):
            return False
    return True


def in_axis_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Return each dimension once: first those of `AXES`, then the others by name."""
    return tuple(sorted(set(axes), key=lambda axis: ((*AXES, axis).index(axis), axis)))


def c_condition(when: When, names: Mapping[Axis, str] | None = None, is_category: str = "{} == {}") -> str:
    """Write the condition as a C expression, which is empty if it always holds.

    `names` gives the C expression of a dimension. `is_category` is formatted with a categorical one and its value.
    """
    tests = []
    for axis in in_axis_order(when):
        (low, high), name = when[axis], (names or {}).get(axis, axis)
        bounds = [f"{name} {sign} {end}" for sign, end in ((">=", low), ("<=", high)) if end is not None]
        equals = is_category.format(name, low) if isinstance(low, str) else f"{name} == {low}"
        tests += [equals] if low is not None and low == high else bounds
    return " && ".join(tests)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A gate's value on some cases. With no type, it holds for all types."""

    gate: str
    type: str | None = None
    when: When = field(default_factory=dict)
    value: Value
    # A second default, which the source takes in place of the usual one for some column counts.
    by_cols: Annotated[Value | None, omitted_if(None)] = None

    def covers(self, gate: str, case: Case) -> bool:
        return self.gate == gate and self.type in (None, case.type) and holds(self.when, case)


def look_up(settings: Iterable[Setting], gate: str, case: Case) -> Value:
    """Return the value of the first setting that covers the case."""
    for setting in settings:
        if setting.covers(gate, case):
            return setting.value
    raise KeyError(f"{gate} has no value for {case}")


@dataclass(frozen=True, kw_only=True)
class Gate:
    """One decision in dispatch code.

    A `max` or `min` gate is a cutoff on `dimension`. A `max` cutoff sends sizes up to its value to its kernel family,
    and a `min` cutoff sizes from its value on (none, if it is 0). A `choice` changes the kernel of the families in
    `routes` for the `ops`; an empty list means all.
    """

    name: str
    about: str = ""
    kind: Literal["choice", "max", "min"] = "choice"
    values: tuple[Value, ...]
    # The dimensions that a rule may depend on, besides the type. A rule may span a range of each ordered one.
    per: tuple[Axis, ...] = ()
    # A rule may also be limited to row counts `from` a threshold on, or `up_to` one.
    rows: Literal["from", "up_to"] | None = None
    routes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    # The name of the gate's group. The gates of a group take their values together.
    knob: str = ""
    # Try this gate only while all others have their defaults.
    alone: bool = False
    # The value that turns an optimisation off. Choosing it needs only a gain that is certain, however small.
    plain: Value | None = None
    # For a gate whose timings are known to forecast badly, the gain that a rule needs at each of its sizes.
    least_gain: Annotated[float, omitted_if(0)] = 0
    dimension: Annotated[Axis, omitted_if("batch")] = "batch"
    # The dimensions of `per` whose values are names.
    categorical: Annotated[tuple[Axis, ...], omitted_if(())] = ()
    # A choice has no say on the cases that do not meet this condition.
    within: Annotated[When, omitted_if({})] = field(default_factory=dict, hash=False)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The dimensions that a rule's condition may name, in the order of the header function's parameters."""
        return in_axis_order((*self.per, "rows") if self.rows else self.per)

    def admits(self, value: Value, case: Case) -> bool:
        """Return whether this cutoff, at the given value, sends the case to its kernel family."""
        size = int(case.dimension(self.dimension))
        return size <= int(value) if self.kind == "max" else 0 < int(value) <= size

    def shapes(self, family: str, op: str) -> bool:
        return self.kind == "choice" and _among(family, self.routes) and _among(op, self.ops)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kernel family. Dispatch tries the families in order, and one with no cutoff takes every case that is left."""

    name: str
    cutoff: str | None = None
    ops: tuple[str, ...] = ()
    # No value of an earlier family's cutoff leaves it a smaller batch than this, so it is not timed on one.
    min_batch: Annotated[int, omitted_if(0)] = 0


@dataclass(frozen=True)
class GateGroup:
    """Gates that take their values together, with the tuples of values to try."""

    name: str
    gates: tuple[Gate, ...]
    options: tuple[tuple[Value, ...], ...]

    @property
    def lead(self) -> Gate:
        """The first gate. All gates of a group have the same kind, kernel families, ops and dimensions."""
        return self.gates[0]

    def settings(self, option: tuple[Value, ...]) -> dict[str, Value]:
        return {gate.name: value for gate, value in zip(self.gates, option, strict=True)}


@dataclass(frozen=True, kw_only=True)
class Space:
    """What can be tuned in one set of kernels on one device."""

    gates: tuple[Gate, ...]
    routes: tuple[Family, ...]
    # The defaults of an unknown device, and then the defaults in which this device differs from those.
    generic: tuple[Setting, ...]
    shipped: tuple[Setting, ...] = ()
    # A gate group named here tries these tuples, not every combination of its gates' values.
    options: dict[str, tuple[tuple[Value, ...], ...]] = field(default_factory=dict)
    # The gates that this run leaves at their defaults, and the gates that were left out, each with the reason.
    fixed: tuple[str, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    # For whole models: the switches that the gates stand for. Their runs are slow, so they are tried one at a time.
    switches: tuple[Switch, ...] = ()
    # Every type that a search space file declares, tuned or not.
    types: tuple[str, ...] = ()
    # The types that leave more gates than `fixed` at their defaults, as where runs with different gates were merged.
    fixed_by_type: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # For each model that came from a GGUF file, by its name in the workload: the hash of its header.
    model_digests: dict[str, str] = field(default_factory=dict)

    @property
    def is_declared(self) -> bool:
        """Whether a search space file declares these kernels. The rules for llama.cpp's are more cautious."""
        return bool(self.types)

    @cached_property
    def by_name(self) -> dict[str, Gate]:
        return {gate.name: gate for gate in self.gates}

    @cached_property
    def groups(self) -> tuple[GateGroup, ...]:
        members: dict[str, list[Gate]] = {}
        for gate in self.gates:
            if gate.name not in self.fixed:
                members.setdefault(gate.knob or gate.name, []).append(gate)
        return tuple(
            GateGroup(name, tuple(gates), self.options.get(name, tuple(product(*(gate.values for gate in gates)))))
            for name, gates in members.items()
        )

    @cached_property
    def _default_values(self) -> dict[Case, dict[str, Value]]:
        return {}

    def default_values(self, case: Case) -> Mapping[str, Value]:
        if case not in self._default_values:
            settings = [setting for setting in self.shipped + self.generic if setting.type in (None, case.type)]
            self._default_values[case] = {gate.name: look_up(settings, gate.name, case) for gate in self.gates}
        return self._default_values[case]

    def default_by_cols(self, gate: str, case: Case) -> Value | None:
        """Return the gate's second default for cases like this one, if it has one."""
        return next((each.by_cols for each in self._by_cols if each.covers(gate, case)), None)

    def certain_defaults(self, case: Case) -> Mapping[str, Value]:
        """Return the defaults that do not depend on the column count. For any other gate, every value is a change."""
        values = self.default_values(case)
        return {k: v for k, v in values.items() if self.default_by_cols(k, case) is None} if self._by_cols else values

    @cached_property
    def _by_cols(self) -> list[Setting]:
        return [setting for setting in self.shipped if setting.by_cols is not None]

    @cached_property
    def families_for(self) -> Callable[[str], list[Family]]:
        """A function that lists the kernel families that run an op."""
        return cache(lambda op: [family for family in self.routes if _among(op, family.ops)])

    @cached_property
    def _shaping(self) -> Callable[[str, str], list[list[str]]]:
        """A function that lists the gates of each group that changes a family's kernel for an op."""
        return cache(lambda *at: [[g.name for g in group.gates] for group in self.groups if group.lead.shapes(*at)])

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def admitted(self, values: Mapping[str, Value], case: Case) -> list[str]:
        """Return the kernel families that the cutoffs let the case try, in order."""
        return [
            family.name
            for family in self.families_for(case.op)
            if family.cutoff is None or self.by_name[family.cutoff].admits(values[family.cutoff], case)
        ]

    def may_take(self, family: Family, case: Case) -> bool:
        """Return whether any value of the family's cutoff lets the case try that family."""
        gate = self.by_name[family.cutoff] if family.cutoff else None
        return case.batch >= family.min_batch and (gate is None or any(gate.admits(v, case) for v in gate.values))

    def groups_for(self, cases: Iterable[Case]) -> list[GateGroup]:
        """Return the gate groups that can affect the op of any of the cases."""
        ops = {case.op for case in cases}
        return [group for group in self.groups if any(self.reaches(group.lead, op) for op in ops)]

    def reaches(self, gate: Gate, op: str) -> bool:
        return any(family.cutoff == gate.name or gate.shapes(family.name, op) for family in self.families_for(op))

    def reaches_case(self, gate: Gate, case: Case) -> bool:
        return self.reaches(gate, case.op) and holds(gate.within, case)

    def variant_for(self, family: str, settings: Mapping[str, Value], case: Case) -> Variant:
        """Return the variant that forces `family`, with the gate groups that affect the case and are not default."""
        default, certain = self.default_values(case), self.certain_defaults(case)
        kept: dict[str, Value] = {}
        for names in self._shaping(family, case.op):
            for name in names:
                if name in settings and settings[name] != certain.get(name) and holds(self.by_name[name].within, case):
                    kept |= {each: settings.get(each, default[each]) for each in names}
                    break
        return Variant.of(family, kept)

    def for_type(self, weight_type: str) -> Self:
        """Return this space with every gate fixed that was not tuned for the type."""
        fixed = self.fixed_by_type.get(weight_type)
        return self if fixed is None else replace(self, fixed=fixed, fixed_by_type={})

    def only(self, names: Iterable[str]) -> Self:
        """Return this space with every gate fixed but the named ones and the rest of their groups."""
        names = list(names)
        for name in names:
            if name not in self.by_name:
                why = self.skipped.get(name, "these kernels have no such gate")
                raise InputError(f"cannot tune {name!r}: {why}; choose from {', '.join(self.by_name)}")
        groups = {self.by_name[name].knob or name for name in names}
        fixed = tuple(gate.name for gate in self.gates if (gate.knob or gate.name) not in groups)
        return replace(self, fixed=fixed, fixed_by_type={}) if names else self

    def without(self, reasons: Mapping[str, str]) -> Self:
        """Return this space without some gates. A `min` cutoff is its family's only caller, so that family goes too."""
        gone = {name for name in reasons if self.by_name[name].kind == "min"}
        return replace(
            self,
            gates=tuple(gate for gate in self.gates if gate.name not in reasons),
            routes=tuple(family for family in self.routes if family.cutoff not in gone),
            generic=tuple(setting for setting in self.generic if setting.gate not in reasons),
            shipped=tuple(setting for setting in self.shipped if setting.gate not in reasons),
            skipped={**self.skipped, **reasons},
        )


def _among(name: str, names: tuple[str, ...]) -> bool:
    return not names or name in names
