"""Forecast from kernel timings how much of a whole model's time some changes save."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median

import numpy as np

from search_spaces.models.scenarios import MICRO_BATCHES
from search_spaces.work import ROUTER_TYPE
from tuner.deciding.by_type import Decision, TypeResult
from tuner.deciding.changes import Changes
from tuner.statistics.prediction import ModelScenario

# A model on a card in one type, and a kind of use such as generation.
Use = tuple[str, ...]


def kind_of(where: ModelScenario) -> str:
    """Group the scenarios as users meet them: generation, small batches and prompts, each at every depth."""
    kind = "generation" if where.batch == 1 else "small batches" if where.batch < MICRO_BATCHES[0] else "prompts"
    return kind if where.scenario.startswith("prompt") or not where.scenario else f"{kind}, {where.scenario}"


def _use_of(where: ModelScenario) -> Use:
    return where.card, where.model, where.quant, kind_of(where)


def _setting_of(use: Use) -> tuple[str, str, bool, str]:
    """Reduce a use to what is left without its weight type, its depth and its KV type."""
    card, model, quant, kind = use
    return card, model, quant == ROUTER_TYPE, kind.partition(",")[0]


class Worth:
    """A model's time is that of all its timed ops. Those are most of it, so a share is a little too high."""

    def __init__(self, results: Sequence[TypeResult], exported_types: Collection[str]) -> None:
        self._total_us: dict[ModelScenario, float] = defaultdict(float)
        predictions = {each.name: each.decision.simulation.prediction for each in results if each.decision}
        for prediction in predictions.values():
            for where, time_us in zip(prediction.model_scenarios, prediction.default_us.tolist(), strict=True):
                self._total_us[where] += time_us
        matmuls_us: dict[tuple[str, str, int], list[float]] = defaultdict(list)
        for where, time_us in self._total_us.items():
            matmuls_us[where.card, where.model, where.batch] += [time_us] * (where.quant != ROUTER_TYPE)
        self._whole_models = {key[:2] for key, times_us in matmuls_us.items() if times_us}
        # A router or an attention is timed once for all types, so it joins the matmuls of a middling type.
        for where in [where for where in self._total_us if where.quant == ROUTER_TYPE]:
            if times_us := matmuls_us[where.card, where.model, where.batch]:
                self._total_us[where] += median(times_us)
            elif where[:2] in self._whole_models:
                del self._total_us[where]
        exported = {where for name in exported_types for where in predictions[name].model_scenarios}
        self._alike = Counter(map(_setting_of, {_use_of(where) for where in exported & self._total_us.keys()}))

    def overall(self, shares: Mapping[Use, float]) -> float:
        """Add up the shares so that a model counts once in each kind of use, whatever its exported types and depths.

        A model of which only the attention was timed does not count, since its shares are of that op alone.
        """
        own = (use for use in shares if use[:2] in self._whole_models and _setting_of(use) in self._alike)
        return sum(shares[use] / self._alike[_setting_of(use)] for use in own)

    def shares(self, decision: Decision, changes: Changes, others: Changes) -> dict[Use, float]:
        """Return the share of the time that the changes save beside the others, as a mean over each use's batches."""
        simulation, prediction = decision.simulation, decision.simulation.prediction
        new, old = (simulation.launches(each, simulation.whole) for each in (others | changes, others - changes))
        saved_us = prediction.default_us * (np.exp(-prediction.log_gains(old)) - np.exp(-prediction.log_gains(new)))
        by_use = defaultdict(list)
        for where, saved in zip(prediction.model_scenarios, saved_us.tolist(), strict=True):
            if where in self._total_us:
                by_use[_use_of(where)].append(saved / self._total_us[where])
        return {use: fmean(each) for use, each in by_use.items()}
