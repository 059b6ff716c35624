"""Estimate how long a tune takes. The figures are rough, and are never shown as a measurement."""

from collections.abc import Sequence

from kernels.llama.ops.known import op_for
from search_spaces.work import Workload, cases_of

# The processor time of the files that every build has, and that of each type with its copies of the vector kernel.
_SHARED_BUILD_S, _TYPE_BUILD_S, _ALL_VARIANTS_FACTOR = 400, 190, 1.7
# No build is quicker than its slowest file.
_LEAST_BUILD_S = 90
# A case is checked and timed with many variants. This is the host's time for that, and how often the op then runs.
_CASE_S, _RUNS_PER_CASE = 0.04, 100
_BYTES_PER_S = 2e12


def build_seconds(types: Sequence[str], all_variants: bool, cores: int) -> float:
    per_type = _TYPE_BUILD_S * (_ALL_VARIANTS_FACTOR if all_variants else 1)
    return max(_LEAST_BUILD_S, (_SHARED_BUILD_S + per_type * len(types)) / cores)


def timing_seconds(workload: Workload) -> float:
    """Return the time on a card as fast as an H100."""
    return sum(_CASE_S + _RUNS_PER_CASE * op_for(case).traffic_bytes() / _BYTES_PER_S for case in cases_of(workload))
