"""What `verify` measures on whole models, and what a table says of it."""

from dataclasses import dataclass
from typing import Any, Literal

from search_spaces.space import Setting

Test = Literal["prompt", "lm_head", "generation"]
# The order in which the two builds take their turns, which cancels a steady drift.
TURNS = ("shipped", "patched", "patched", "shipped")


@dataclass(frozen=True, kw_only=True)
class ModelCell:
    """One llama-bench test. `records` holds its output for each of `TURNS`."""

    test: Test
    batch: int
    # The types and gates whose rules change what it launches. With none, the cell is a control.
    gates: tuple[tuple[str, str], ...]
    records: tuple[dict[str, Any], dict[str, Any], dict[str, Any], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """Equal setups give the same measurement, so a second `verify` skips them."""

    # Only the latest series counts; `verify --fresh` starts another.
    series: int
    model: str
    quant: str
    # Of a synthetic model, which may have been cut to fit.
    layers: int | None
    flash_attention: bool
    # The changed rules for the model's types, as they were patched in.
    rules: tuple[Setting, ...]


@dataclass(frozen=True, kw_only=True)
class ModelRun:
    setup: ModelSetup
    date: str
    cells: tuple[ModelCell, ...]
    # Cases on which the patched build launched what the table says, and matched the reference.
    launches_confirmed: int
    # The largest relative distance between the two builds' logits.
    logits_error: float
    # How many distinct experts a synthetic model's routers chose.
    experts_reached: int = 0


@dataclass(frozen=True, kw_only=True)
class Speedup:
    """Patched over shipped in one cell, with speeds in tokens per second."""

    test: Test
    batch: int
    shipped: float
    patched: float
    gain: float
    interval: tuple[float, float]
    control: bool


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    model: str
    quant: str
    layers: int | None
    flash_attention: bool
    date: str
    launches_confirmed: int
    logits_error: float
    speedups: tuple[Speedup, ...]
