"""Cases, workloads and variants: what is run, how often, and with which settings."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from search_spaces.tiles import tile_width

Value = bool | int | str
# The value of a `max` cutoff that has no limit. It is the largest C int.
ALWAYS = 2**31 - 1

# The ops of a model. `matmul_add` and `glu` are the groups that an engine may fuse into one launch.
DENSE_OPS = ("matmul", "matmul_add", "glu", "lm_head")
EXPERT_OPS = ("expert_glu", "expert_matmul")
MATMUL_OPS = DENSE_OPS + EXPERT_OPS
ROUTER_OP = "topk"
ROUTER_TYPE = "F32"
# The `quant` of a model whose tensors have several types.
MIXED = "mixed"
MIN_PER_STEP, MAX_PER_STEP = 1e-9, 1e9


class Case(NamedTuple):
    """One op on one weight type at one size. Each token uses `used` of the `experts` matrices; dense ops have none.

    A dimension whose values are integers is ordered (depth). One whose values are names is categorical (KV type).
    """

    op: str
    type: str
    rows: int
    cols: int
    batch: int
    experts: int = 0
    used: int = 0
    # The op's further dimensions, sorted by name. Set them through `with_dimensions`.
    extra: tuple[tuple[str, int | str], ...] = ()

    def dimension(self, name: str) -> int | str:
        """Return any dimension by its name, or 0 if this case does not have it."""
        value: int | str | None = getattr(self, name) if name in CASE_FIELDS else dict(self.extra).get(name)
        if value is None and name in DERIVED_DIMENSIONS and self.op in MATMUL_OPS:
            return DERIVED_DIMENSIONS[name](self)
        return value or 0

    def with_dimensions(self, /, **dimensions: int | str) -> "Case":
        """Return a copy with these dimensions changed or added."""
        values: dict[str, Any] = self.as_dict() | dimensions
        fields = {name: values.pop(name) for name in CASE_FIELDS}
        return Case(**fields, extra=tuple(sorted(values.items())))

    def as_dict(self) -> dict[str, Any]:
        """Return the op, the type and every dimension by name."""
        return dict(zip(CASE_FIELDS, self[:-1], strict=True)) | dict(self.extra)

    def __str__(self) -> str:
        sides = [f" {count} {name}" for count, name in ((self.rows, "rows"), (self.cols, "cols")) if count]
        shape = f" {self.rows}x{self.cols}" if len(sides) == 2 else "".join(sides)
        experts = f" {self.used} of {self.experts} experts" if self.experts else ""
        extra = "".join(f" {name} {value}" for name, value in self.extra)
        return f"{self.op} {self.type}{shape}{experts} batch {self.batch}{extra}"


# The fields that every case has.
CASE_FIELDS = Case._fields[:-1]
# The dimensions of a model's matmul that follow from its fields.
DERIVED_DIMENSIONS: dict[str, Callable[[Case], int]] = {
    "is_expert": lambda case: int(case.experts > 0),
    "tile_width": lambda case: tile_width(case.rows, case.batch, case.experts, case.used),
}


class Use(NamedTuple):
    """A model runs a case `per_step` times in each step of a scenario. `quant` tells apart the files of one model."""

    model: str
    quant: str
    case: Case
    per_step: float
    # What tells the scenario from others of the case's batch size. It is empty for the usual one.
    scenario: str = ""


Workload = tuple[Use, ...]


def cases_of(workload: Workload) -> list[Case]:
    return sorted({use.case for use in workload})


class Variant(NamedTuple):
    """A forced kernel family, with the gates that differ from their defaults. `DEFAULT` forces nothing."""

    family: str
    settings: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, family: str, settings: Mapping[str, Value] | None = None) -> Self:
        return cls(family, tuple(sorted((settings or {}).items())))

    @classmethod
    def parse(cls, text: str) -> Self:
        family, settings = json.loads(text)
        return cls.of(family, settings)

    @property
    def text(self) -> str:
        """The stored form, which `parse` reads."""
        return json.dumps([self.family, dict(self.settings)])

    @property
    def is_default(self) -> bool:
        return self.family in (DEFAULT.family, DEFAULT_AGAIN.family)

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{gate}={show(value)}" for gate, value in self.settings)])


DEFAULT = Variant("shipped")
# The default under a second name, prepared and timed separately. Comparing the two measures the noise.
DEFAULT_AGAIN = Variant("shipped-again")


def show(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
