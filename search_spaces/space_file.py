"""A search space file: kernels, their gates, and the launches that each setting makes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from search_spaces.errors import InputError
from search_spaces.expression import ExpressionError, evaluate
from search_spaces.formats import PACKAGE, from_data, read_toml
from search_spaces.space import Gate, Route, Setting, Space
from search_spaces.switches import STRICT, Name
from search_spaces.work import Arm, Case, Use, Value, Workload

BUILTIN = PACKAGE / "builtin.toml"

Sizes = Annotated[tuple[Value, ...], Field(min_length=1, max_length=3)]


@dataclass(frozen=True, kw_only=True)
class GateEntry(Gate):
    __pydantic_config__: ClassVar = STRICT
    shipped: Value


@dataclass(frozen=True, kw_only=True)
class BufferEntry:
    """`input` and `cold` come from the Python file; of a `cold` one, enough copies rotate to miss the cache."""

    __pydantic_config__: ClassVar = STRICT
    role: Literal["input", "cold", "output", "scratch"]
    dtype: Literal["float32", "float16", "float64", "int32", "uint32", "int8", "uint8"] = "float32"
    # In elements. Inputs are as large as the arrays that the Python file gives.
    size: Value = 0


@dataclass(frozen=True, kw_only=True)
class LaunchEntry:
    __pydantic_config__: ClassVar = STRICT
    when: Value = True
    # If this is false the arm cannot run the case.
    requires: Value = True
    source: str
    kernel: Name
    defines: dict[Name, Value] = field(default_factory=dict)
    groups: Sizes
    group_size: Sizes
    # Buffers by name; anything else is an expression, passed as a 32-bit integer.
    args: tuple[Value, ...]


@dataclass(frozen=True, kw_only=True)
class CaseEntry:
    __pydantic_config__: ClassVar = STRICT
    model: str = "workload"
    op: str = "op"
    rows: PositiveInt
    cols: PositiveInt = 1
    count: PositiveFloat = 1


@dataclass(frozen=True, kw_only=True)
class Contents:
    __pydantic_config__: ClassVar = STRICT
    name: str
    python: str
    types: Annotated[tuple[Name, ...], Field(min_length=1)] = ("F32",)
    batches: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1,)
    tolerance: PositiveFloat = 1e-4
    routes: Annotated[tuple[Route, ...], Field(min_length=1)] = (Route(name="default"),)
    gates: Annotated[tuple[GateEntry, ...], Field(min_length=1)]
    buffers: dict[Name, BufferEntry]
    launches: tuple[LaunchEntry, ...]
    cases: Annotated[tuple[CaseEntry, ...], Field(min_length=1)]
    ragged: tuple[CaseEntry, ...] = ()


class Launch(NamedTuple):
    """A launch with every expression worked out."""

    source: str
    kernel: str
    defines: tuple[tuple[str, Value], ...]
    groups: tuple[int, ...]
    group_size: tuple[int, ...]
    args: tuple[str | int, ...]

    def __str__(self) -> str:
        defines = "".join(f" {name}={value}" for name, value in self.defines)
        shape = "/".join("x".join(map(str, sizes)) for sizes in (self.groups, self.group_size))
        return f"{self.kernel}({','.join(map(str, self.args))}){defines} {shape}"


@dataclass(frozen=True)
class SpaceFile:
    path: Path
    contents: Contents

    @classmethod
    def load(cls, path: Path) -> "SpaceFile":
        loaded = cls(path.absolute(), from_data(Contents, read_toml(path), str(path), "see docs/search-spaces.md"))
        for key, problem in loaded._problems():
            raise InputError(f"{path}: {key}: {problem}")
        return loaded

    @cached_property
    def space(self) -> Space:
        entries = self.contents.gates
        return Space(
            gates=tuple(Gate(**{k: v for k, v in vars(entry).items() if k != "shipped"}) for entry in entries),
            routes=self.contents.routes,
            generic=tuple(Setting(gate=entry.name, value=entry.shipped) for entry in entries),
        )

    def beside(self, name: str) -> Path:
        return self.path.parent / name

    def files(self) -> list[Path]:
        names = dict.fromkeys([self.contents.python, *(launch.source for launch in self.contents.launches)])
        return [self.path, *map(self.beside, names)]

    def workload(self, types: Sequence[str]) -> Workload:
        counts: dict[tuple[str, Case], float] = {}
        for entry in self.contents.cases:
            for case in (case for name in types for case in self.cases(entry, name)):
                counts[entry.model, case] = counts.get((entry.model, case), 0) + entry.count
        return tuple(Use(model, case.type, case, count) for (model, case), count in counts.items())

    def cases(self, entry: CaseEntry, weight_type: str) -> list[Case]:
        return [Case(entry.op, weight_type, entry.rows, entry.cols, batch) for batch in self.contents.batches]

    def launches(self, arm: Arm, case: Case) -> list[Launch]:
        """What a forced route launches, in order; nothing if it cannot run the case."""
        names = self._names(arm, case)
        launches = []
        for index, entry in enumerate(self.contents.launches):
            key = f"launches.{index}"
            if not self._value(f"{key}.when", entry.when, names):
                continue
            if not self._value(f"{key}.requires", entry.requires, names):
                return []
            defines = {name: self._value(f"{key}.defines.{name}", each, names) for name, each in entry.defines.items()}
            launches.append(
                Launch(
                    entry.source,
                    entry.kernel,
                    tuple((name, int(each) if isinstance(each, bool) else each) for name, each in defines.items()),
                    tuple(self._count(f"{key}.groups", each, names, 1) for each in entry.groups),
                    tuple(self._count(f"{key}.group_size", each, names, 1) for each in entry.group_size),
                    tuple(
                        str(each)
                        if each in self.contents.buffers
                        else self._count(f"{key}.args", each, names, -(1 << 31))
                        for each in entry.args
                    ),
                )
            )
        return launches

    def buffer_size(self, name: str, case: Case) -> int:
        """In elements. It may not depend on gates, since arms share their buffers."""
        return self._count(f"buffers.{name}.size", self.contents.buffers[name].size, case._asdict(), 1)

    def _names(self, arm: Arm, case: Case) -> dict[str, Value]:
        return {**case._asdict(), "route": arm.route, **self.space.shipped_values(case), **dict(arm.settings)}

    def _value(self, key: str, expression: Value, names: Mapping[str, Value]) -> Value:
        try:
            return evaluate(expression, names)
        except ExpressionError as error:
            raise InputError(f"{self.path}: {key}: {error}") from None

    def _count(self, key: str, expression: Value, names: Mapping[str, Value], least: int) -> int:
        value = self._value(key, expression, names)
        if isinstance(value, str) or not least <= value < 1 << 31:
            raise InputError(f"{self.path}: {key}: {expression!r} gives {value!r}; it must be from {least} to 2^31 - 1")
        return int(value)

    def _problems(self) -> Iterator[tuple[str, str]]:
        contents = self.contents
        routes = [route.name for route in contents.routes]
        taken = {*Case._fields, "route", "true", "false", *contents.buffers}
        for index, gate in enumerate(contents.gates):
            if not (gate.name.isidentifier() and gate.name.isascii()) or gate.name in taken:
                yield f"gates.{index}.name", f"{gate.name!r} is taken or is no C identifier; choose another name"
            taken.add(gate.name)
            if gate.shipped not in gate.values or len({type(value) for value in gate.values}) > 1:
                yield f"gates.{index}.values", "they must be of one type and include `shipped`; correct them"
            if gate.kind != "choice" and (type(gate.shipped) is not int or gate.per or gate.knob):
                yield f"gates.{index}", "a cutoff is one whole number; give it numbers, and no `per` or `knob`"
            if gate.kind != "choice" and gate.name not in [route.cutoff for route in contents.routes]:
                yield f"gates.{index}", "no route has this cutoff; name it as a route's `cutoff`"
            if unknown := set(gate.routes) - set(routes):
                yield f"gates.{index}.routes", f"there is no route {min(unknown)!r}; choose from {', '.join(routes)}"
        cutoffs = [gate.name for gate in contents.gates if gate.kind != "choice"]
        for index, route in enumerate(contents.routes):
            if route.cutoff not in (None, *cutoffs):
                yield f"routes.{index}.cutoff", f"{route.cutoff!r} is not a gate of kind max or min; declare it"
            if Arm(route.name).is_shipped:
                yield f"routes.{index}.name", f"{route.name!r} is taken; choose another name"
        if not any(buffer.role == "output" for buffer in contents.buffers.values()):
            yield "buffers", 'there is nothing to check; give a buffer the role "output"'
        for index, launch in enumerate(contents.launches):
            if len(launch.groups) != len(launch.group_size):
                yield f"launches.{index}.groups", "it needs as many entries as `group_size`; correct one of them"
        for path in self.files():
            if not path.is_file():
                yield path.name, f"there is no file {path}; paths are relative to the search space file"
