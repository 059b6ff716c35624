"""The keys of a search space file. A `Value` that is a string is an expression, except among a gate's values."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field, Strict, StrictFloat

from search_spaces.catalog.switches import STRICT, Count, Name
from search_spaces.formats import omitted_if
from search_spaces.space import Family, Gate, When
from search_spaces.work import MAX_PER_STEP, MIN_PER_STEP, Value

Api = Literal["cuda", "opencl"]
APIS: tuple[Api, ...] = ("cuda", "opencl")
Number = Literal["int32", "uint32", "int64", "uint64", "float32", "float64"]
DType = Number | Literal["int8", "uint8", "int16", "uint16", "float16"]

_Size = Annotated[int, Field(ge=0, lt=1 << 31)]
_Batches = Annotated[tuple[Count, ...], Field(min_length=1, max_length=256)]
_Types = Annotated[tuple[Name, ...], Field(min_length=1, max_length=64)]
_Values = Annotated[tuple[Annotated[_Size, Strict()] | Name, ...], Field(min_length=1, max_length=256)]
_Dimensions = Annotated[dict[Name, _Values], Field(max_length=8), omitted_if({})]
_Sizes = Annotated[tuple[Value, ...], Field(min_length=1, max_length=3)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Typed = Annotated[dict[Number | Literal["local"], Value | StrictFloat], Field(min_length=1, max_length=1)]
# A kernel argument is a buffer, a 32-bit number, a typed number such as { int64 = 1 }, or { local = BYTES } in OpenCL.
Argument = Value | StrictFloat | _Typed


@dataclass(frozen=True, kw_only=True)
class GateEntry(Gate):
    shipped: Value
    # On a device for which this is false, the gate keeps its default value.
    when: Value = True
    # The values in the file's `dimensions` show which are categorical.
    categorical: Annotated[tuple[()], omitted_if(())] = ()
    # Only llama.cpp's gates have such a threshold, or such a condition.
    least_gain: Annotated[float, Field(ge=0, le=0), omitted_if(0)] = 0
    within: Annotated[When, Field(max_length=0), omitted_if({})] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Route(Family):
    """A kernel family under its public name. Releases list its keys as `Route.name` and so on."""


@dataclass(frozen=True, kw_only=True)
class RouteEntry(Route):
    """One entry of the file's `routes`."""


@dataclass(frozen=True, kw_only=True)
class BufferEntry:
    """A kernel's buffer. The Python file fills `input` and `cold` ones, and a `cold` one is kept out of the cache."""

    role: Literal["input", "cold", "output", "scratch"]
    # If an input gives a dtype, its array must have that dtype.
    dtype: DType | None = None
    # In elements. Inputs are as large as the arrays that the Python file gives.
    size: Value = 0
    ops: tuple[str, ...] = ()

    @property
    def written_dtype(self) -> DType:
        return self.dtype or "float32"

    @property
    def is_written(self) -> bool:
        return self.role in ("output", "scratch")


@dataclass(frozen=True, kw_only=True)
class LaunchEntry:
    when: Value = True
    # If this is false the variant cannot run the case.
    requires: Value = True
    source: str | dict[Api, str]
    kernel: Name
    defines: dict[Name, Value] = field(default_factory=dict)
    groups: _Sizes
    group_size: _Sizes
    # CUDA's dynamic shared memory.
    shared_bytes: Value = 0
    args: tuple[Argument, ...]

    @property
    def sources(self) -> dict[Api, str]:
        """Return the source file for each API. A file that ends in neither .cu nor .cl serves both."""
        if isinstance(self.source, dict):
            return self.source
        other = {".cu": "opencl", ".cl": "cuda"}.get(self.source[-3:].lower())
        return {api: self.source for api in APIS if api != other}


@dataclass(frozen=True, kw_only=True)
class CaseEntry:
    when: Value = True
    model: str = "workload"
    op: str = "op"
    rows: _Size = 0
    cols: _Size = 0
    experts: _Size = 0
    used: _Size = 0
    count: Annotated[float, Field(ge=MIN_PER_STEP, le=MAX_PER_STEP)] = 1
    types: _Types | None = None
    batches: _Batches | None = None
    dimensions: _Dimensions = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Contents:
    # pydantic applies this to the entries too.
    __pydantic_config__: ClassVar = STRICT
    name: Annotated[str, Field(min_length=1, max_length=200)]
    python: str
    types: _Types = ("F32",)
    default_types: _Types | None = None
    batches: _Batches = (1,)
    # The file's own dimensions. Each case runs at every combination of their values, as it does at every batch.
    dimensions: _Dimensions = field(default_factory=dict)
    tolerance: _Positive = 1e-4
    options: dict[Api, tuple[str, ...]] = field(default_factory=dict)
    derived: Annotated[dict[Name, Value], Field(max_length=256)] = field(default_factory=dict)
    constraints: Annotated[tuple[str, ...], Field(max_length=256)] = ()
    routes: Annotated[tuple[RouteEntry, ...], Field(min_length=1, max_length=64)] = (RouteEntry(name="default"),)
    gates: Annotated[tuple[GateEntry, ...], Field(min_length=1, max_length=64)]
    buffers: Annotated[dict[Name, BufferEntry], Field(max_length=256)]
    launches: Annotated[tuple[LaunchEntry, ...], Field(min_length=1, max_length=256)]
    cases: Annotated[tuple[CaseEntry, ...], Field(min_length=1, max_length=1024)] = (CaseEntry(),)
    ragged: Annotated[tuple[CaseEntry, ...], Field(max_length=1024)] = ()
