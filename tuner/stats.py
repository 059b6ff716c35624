"""Statistics of paired log ratios, as pure functions."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

# The noise of the whole run counts as this many degrees of freedom beside a case's own.
_PRIOR_DEGREES = 4
# A 20% trimmed mean has this much more variance than a mean, on normal data.
_TRIMMING_COST = 1.15
_MAD_TO_SIGMA = 1.4826
_LEAST_CASES_FOR_BIAS = 8


class Noise(NamedTuple):
    """Variances of a log ratio: from round to round, and the part that more rounds do not average out."""

    per_round: float = 0.0
    lasting: float = 0.0


class Estimate(NamedTuple):
    """A log ratio with the variance of that estimate."""

    value: float
    variance: float = 0.0
    degrees: float = math.inf

    def bounds(self, confidence: float = 0.975) -> tuple[float, float]:
        """The ratio's limits, each one-sided at `confidence`; by default a 95% interval."""
        margin = float(stdtrit(min(self.degrees, 1e6), confidence)) * math.sqrt(self.variance)
        return math.exp(self.value - margin), math.exp(self.value + margin)


def trimmed_estimate(log_ratios: Sequence[float], noise: Noise) -> Estimate:
    """The 20% trimmed mean with Yuen's variance, drawn towards the run's noise so that few rounds cannot look exact."""
    ordered, count = sorted(log_ratios), len(log_ratios)
    cut = (count + 2) // 5
    kept = ordered[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre = sum(winsorized) / count
    degrees = len(kept) - 1
    own = sum((value - centre) ** 2 for value in winsorized) / len(kept)
    prior = _PRIOR_DEGREES * _TRIMMING_COST * noise.per_round / count
    variance = (own + prior) / (degrees + _PRIOR_DEGREES) + noise.lasting
    return Estimate(sum(kept) / len(kept), variance, degrees + _PRIOR_DEGREES)


def noise_of(pairs: Sequence[Sequence[float]]) -> Noise:
    """Noise from each case's log ratios of shipped to itself.

    An arm is compared with the mean of both shipped timings, which has three quarters of such a pair's variance.
    """
    pairs = [case for case in pairs if case]
    if not pairs:
        return Noise()
    per_round = 0.75 * _robust_variance([value for case in pairs for value in case])
    repeated = [case for case in pairs if len(case) >= 4]
    if len(repeated) < _LEAST_CASES_FOR_BIAS:
        return Noise(per_round)
    within = _robust_variance([(b - a) / math.sqrt(2) for case in repeated for a, b in pairwise(case)])
    between = _robust_variance([sum(case) / len(case) for case in repeated])
    return Noise(per_round, 0.75 * max(0.0, between - within * float(np.mean([1 / len(case) for case in repeated]))))


def _robust_variance(centred: Sequence[float]) -> float:
    return float(_MAD_TO_SIGMA * np.median(np.abs(centred))) ** 2


def sum_of_parts(value: float, variances: NDArray[np.float64], degrees: NDArray[np.float64]) -> Estimate:
    """An estimate whose error is a sum of independent ones (Welch and Satterthwaite)."""
    total = float(variances.sum())
    spread = float((variances**2 / degrees).sum())
    return Estimate(value, total, total**2 / spread if spread > 0 else math.inf)


def has_drifted(now_us: Sequence[float], usual_us: Sequence[float], limit: float) -> bool:
    """Whether the shipped arm's typical case has moved by more than the fraction `limit`."""
    return bool(now_us) and abs(float(np.median(np.log(np.divide(now_us, usual_us))))) > math.log1p(limit)
