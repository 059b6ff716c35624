"""A table's gains, summed up for reports and exports."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import NamedTuple

from search_spaces.table import Gain, Table
from search_spaces.verification import ModelResult
from search_spaces.work import ROUTER_TYPE

# Headline gains are over the batches of decoding. Larger ones are timed only so that no rule harms them.
HEADLINE_BATCH = 8


class ModelGain(NamedTuple):
    model: str
    # The geometric mean over types and batches, and the same at each batch.
    overall: float
    by_batch: dict[int, float]
    worst: Gain


def model_gains(table: Table) -> list[ModelGain]:
    """Routers are left out where there are matmuls, since their gain is of the router alone."""
    gains = [gain for gain in table.gains if gain.quant != ROUTER_TYPE] or list(table.gains)
    summaries = []
    for model in dict.fromkeys(gain.model for gain in gains):
        own = [gain for gain in gains if gain.model == model]
        small = [gain for gain in own if gain.batch <= HEADLINE_BATCH] or own
        by_batch = {batch: _mean(g for g in small if g.batch == batch) for batch in sorted({g.batch for g in small})}
        summaries.append(ModelGain(model, _mean(small), by_batch, min(own, key=lambda gain: gain.gain)))
    return summaries


def _mean(gains: Iterable[Gain]) -> float:
    return geometric_mean(gain.gain for gain in gains)


def mean_speedup(*results: ModelResult) -> float:
    """The geometric mean over the prompt tests at batches 1 to 8."""
    cells = (each for result in results for each in result.speedups)
    return geometric_mean(each.gain for each in cells if each.test == "prompt" and each.batch <= HEADLINE_BATCH)


def describe_model(result: ModelResult) -> str:
    synthetic = f"{result.quant}, synthetic, {result.layers} layers" if result.layers else ""
    return " ".join(filter(None, [result.model, synthetic])) + ("" if result.flash_attention else ", -fa 0")


def describe_gain(gain: float | None, interval: tuple[float, float] | None) -> str:
    return "" if gain is None else f"{gain:.3f}" + (" ({:.3f}-{:.3f})".format(*interval) if interval else "")
