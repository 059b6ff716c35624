"""Predict each model's speedup in each scenario from the kernels that each of its cases would launch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from search_spaces.records.results import Stage
from search_spaces.work import DEFAULT, Case, Use, Variant
from tuner.statistics.estimates import Estimate, error_share_at, margins, noise_of, trimmed_estimate
from tuner.statistics.measurements import CaseMeasurements, Measurements

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
# The last axis runs over cases. Each entry is a number from `Prediction.numbers`, which stands for launched kernels.
Launches = NDArray[np.intp]
_VariantsByCase = Mapping[Case, Sequence[Variant]]

DEFAULT_LAUNCHES = 0
# No variant that passed its check launches these kernels. Such a case counts with the default's time.
UNKNOWN = -1
# An import has a scenario for each case, so its shares grow with the square of its rows unless they are sparse.
# Up to this many entries, a dense matrix is quicker.
_LARGEST_DENSE = 400_000


class ModelScenario(NamedTuple):
    """One model in one scenario on one card. No change may slow any of these down."""

    card: str
    model: str
    quant: str
    batch: int
    scenario: str

    @classmethod
    def of(cls, card: str, use: Use) -> "ModelScenario":
        return cls(card, use.model, use.quant, use.case.batch, use.scenario)

    def __str__(self) -> str:
        scenario, card = self.scenario and f" ({self.scenario})", self.card and f" on {self.card}"
        return f"{self.model} at batch {self.batch}{scenario}{card}"


class Estimates(NamedTuple):
    """Several estimates, with each field of `Estimate` as an array."""

    value: Floats
    variance: Floats
    degrees: Floats
    error_share: Floats

    def margins(self, confidence: float = 0.975) -> Floats:
        return margins(self.variance, self.degrees, self.error_share, confidence)

    def at(self, index: int) -> Estimate:
        return Estimate(*(float(field[index]) for field in self))


@dataclass(frozen=True)
class Prediction:
    """One type's timings as arrays. In the shapes given here, "scenario" is an index into `model_scenarios`."""

    cases: list[CaseMeasurements]
    model_scenarios: list[ModelScenario]
    # [scenario, case]: the case's share of the scenario's default time.
    shares: "Floats | csr_array[np.float64]"
    # [scenario]: that time.
    default_us: Floats
    # For each case, a number for each set of kernels that its variants launch. The stages do not affect the numbers.
    numbers: list[dict[str, int]]
    # [case, launches]. `rounds` is 0 for kernels that were not timed.
    log_ratio: Floats
    variance: Floats
    degrees: Floats
    rounds: NDArray[np.intp]
    # [case]: the default against itself.
    self_log_ratio: Floats
    exact: bool
    is_imported: bool
    # [scenario]: the share of the cases that `part` left out. They keep their default time.
    other_share: Floats | float = 0.0

    @classmethod
    def of(cls, cards: Sequence[Measurements], stages: Sequence[Stage], only: _VariantsByCase | None = None) -> Self:
        """Estimate the cards' cases from the rounds of the given stages, or `only` the given cases and variants."""
        cases: list[CaseMeasurements] = []
        noises, times_us = [], {}
        for card in cards:
            chosen = [each for each in card.cases.values() if only is None or each.case in only]
            index = {each.case: len(cases) + offset for offset, each in enumerate(chosen)}
            noises += [noise_of([each.rounds(each.default_launches, stages) for each in chosen])] * len(chosen)
            cases += chosen
            for use in card.workload:
                if use.case in index:
                    model_scenario = ModelScenario.of(card.card, use)
                    times_us[model_scenario, index[use.case]] = use.per_step * card.cases[use.case].usual_us()

        model_scenarios = {each: row for row, each in enumerate(dict.fromkeys(each for each, _ in times_us))}
        rows, columns = np.array([(model_scenarios[each], column) for each, column in times_us]).T
        weights, shape = np.array(list(times_us.values())), (len(model_scenarios), len(cases))
        totals = np.bincount(rows, weights).astype(np.float64)
        shares = csr_array((weights / totals[rows], (rows, columns)), shape)

        numbers = [_numbered(each) for each in cases]
        # The last column stays empty, since `UNKNOWN` indexes it.
        table = np.zeros((len(cases), max(map(len, numbers)) + 1, 4))
        table[:, :, 2] = math.inf
        for row, each in enumerate(cases):
            variants = each.checks if only is None else (DEFAULT, *only[each.case])
            for launched in {each.checks[variant].launches for variant in variants if variant in each.checks}:
                if values := each.rounds(launched, stages):
                    mean = trimmed_estimate(values, noises[row])
                    table[row, numbers[row][launched]] = mean.value, mean.variance, mean.degrees, len(values)
        self_log_ratio = table[:, DEFAULT_LAUNCHES, 0].copy()
        table[:, DEFAULT_LAUNCHES] = 0, 0, math.inf, 1 << 30
        return cls(
            cases, list(model_scenarios), shares if math.prod(shape) > _LARGEST_DENSE else shares.toarray(),
            totals, numbers, table[..., 0], table[..., 1], table[..., 2], table[..., 3].astype(np.intp),
            self_log_ratio, all(card.exact for card in cards), all(card.is_imported for card in cards),
        )  # fmt: skip

    def part(self, columns: NDArray[np.intp]) -> "Prediction":
        """Return the prediction for some of the cases, and for the models and scenarios that run them."""
        is_kept = np.zeros(len(self.cases), bool)
        is_kept[columns] = True
        rows = np.flatnonzero(self.shares @ is_kept)
        shares = self.shares[rows]
        own = shares[:, columns]
        # An import's parts have one entry in each row, so they gain nothing from being dense.
        if isinstance(own, csr_array) and not self.is_imported and math.prod(own.shape) <= _LARGEST_DENSE:
            own = own.toarray()
        return Prediction(
            [self.cases[column] for column in columns], [self.model_scenarios[row] for row in rows],
            own, self.default_us[rows], [self.numbers[column] for column in columns],
            self.log_ratio[columns], self.variance[columns], self.degrees[columns], self.rounds[columns],
            self.self_log_ratio[columns], self.exact, self.is_imported, shares @ ~is_kept,
        )  # fmt: skip

    def default_launches(self) -> Launches:
        return np.full(len(self.cases), DEFAULT_LAUNCHES, np.intp)

    def pick(self, table: NDArray[np.generic], launches: Launches) -> Floats:
        """Return each case's entry of a [case, launches] table."""
        return np.asarray(table[np.arange(len(self.cases)), launches], np.float64)

    def untimed(self, launches: Launches) -> Mask:
        return np.asarray(self.pick(self.rounds, launches) == 0)

    def log_gains(self, launches: Launches) -> Floats:
        """Return the log of the default time over the time with these launches, as [..., scenario]."""
        return self.log_gains_at(self.pick(self.log_ratio, launches))

    def log_gains_at(self, log_ratios: Floats) -> Floats:
        return np.asarray(-np.log(self._relative_times(np.exp(log_ratios))))

    def _relative_times(self, ratios: Floats) -> Floats:
        return np.asarray(np.asarray(ratios @ self.shares.T) + self.other_share)

    @cached_property
    def _squared_shares(self) -> Any:
        return (self.shares**2).T

    def errors(self, launches: Launches) -> Floats:
        """Return the standard errors of `log_gains`."""
        ratios = np.exp(self.pick(self.log_ratio, launches))
        variances = (ratios**2 * self.pick(self.variance, launches)) @ self._squared_shares
        return np.asarray(np.sqrt(variances) / self._relative_times(ratios))

    def touched(self, cases: Mask) -> Mask:
        """Return whether each scenario runs any of the marked cases, as [..., scenario]."""
        return np.asarray(cases @ self.shares.T > 0)

    def gain(self, launches: Launches, over: Launches, model_scenarios: Mask) -> Estimate:
        """Estimate the mean log gain of `launches` over other launches, in the marked scenarios."""
        return self.gains(launches[None], over, model_scenarios[None]).at(0)

    def gains(self, launches: Launches, over: Launches, model_scenarios: Mask) -> Estimates:
        """Estimate `gain` for each row of `launches` and `model_scenarios`.

        The degrees of freedom come from the Welch-Satterthwaite equation.
        """
        weights = model_scenarios / np.maximum(model_scenarios.sum(axis=1, keepdims=True), 1)
        value, variance, spread, rounds = np.zeros((4, len(launches)))
        for sign, side in ((1, launches), (-1, over)):
            ratios = np.exp(self.pick(self.log_ratio, side))
            totals = self._relative_times(ratios)
            influence = (weights / totals) @ self.shares * ratios * (launches != over)
            parts = influence**2 * self.pick(self.variance, side)
            value -= sign * (weights * np.log(totals)).sum(axis=1)
            variance += parts.sum(axis=1)
            spread += (parts**2 / self.pick(self.degrees, side)).sum(axis=1)
            rounds = np.maximum(rounds, (self.pick(self.rounds, side) * (parts > 0)).max(axis=1))
        return self._estimates(value, variance, spread, rounds)

    def scenario_gains(self, launches: Launches) -> Estimates:
        """Estimate the log gain over the default in each scenario."""
        ratios = np.exp(self.pick(self.log_ratio, launches))
        totals, parts = self._relative_times(ratios), ratios**2 * self.pick(self.variance, launches)
        variance = (self.shares**2) @ parts / totals**2
        spread = (self.shares**4) @ (parts**2 / self.pick(self.degrees, launches)) / totals**4
        (rows, columns), rounds = self.shares.nonzero(), np.zeros(len(totals))
        np.maximum.at(rounds, rows, (self.pick(self.rounds, launches) * (parts > 0))[columns])
        return self._estimates(-np.log(totals), variance, spread, rounds)

    def _estimates(self, value: Floats, variance: Floats, spread: Floats, rounds: Floats) -> Estimates:
        degrees = np.divide(variance**2, spread, out=np.full(len(value), math.inf), where=spread > 0)
        shares = [1.0 if self.is_imported else error_share_at(int(count)) for count in rounds]
        return Estimates(value, variance, degrees, np.array(shares))

    def scenario_gain(self, launches: Launches, model_scenario: int) -> Estimate:
        return self.scenario_gains(launches).at(model_scenario)


def _numbered(each: CaseMeasurements) -> dict[str, int]:
    launches = [each.default_launches, *(check.launches for check in each.checks.values() if check.launches)]
    return {launched: number for number, launched in enumerate(dict.fromkeys(launches))}
