"""A table's gains by model, for reports and exports."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import NamedTuple

from search_spaces.table import Gain, Table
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
