"""Choose the gates that `optimize` tunes: those that the usage reaches, as far as the budget has time for them."""

from collections.abc import Sequence
from typing import NamedTuple

from search_spaces.attention import FLASH_ATTENTION_OPS
from search_spaces.models.scenarios import LONG_PROMPT, USUAL_MICRO_BATCH, USUAL_SLOTS, Prompt, SpeculativeStep
from search_spaces.records.optimization import Usage
from search_spaces.space import Space
from tuner.optimizing.options import DRAFT_LENGTHS
from tuner.verifying.verified_models import QuantizedModel

# Flash attention's gates gain a few percent. But their tests fill a deep cache, and one of them is in a header that
# makes the patched build compile every attention kernel again.
_ATTENTION_BUDGET_S = 600


class GateChoice(NamedTuple):
    # No gates at all give the usual tune.
    gates: list[str]
    # Sentences about the gates that were reached and left out.
    notes: list[str]


def choose_gates(space: Space, files: Sequence[QuantizedModel], usage: Usage, budget_s: float | None) -> GateChoice:
    # Naming a gate allows values that cost these types their accuracy.
    if any(name in space.fixed_by_type for each in files for name in each.types):
        return GateChoice([], [])
    tokens = (usage.slots or USUAL_SLOTS) * (1 + max(DRAFT_LENGTHS) if usage.draft else 1)
    steps = [SpeculativeStep(batch) for batch in range(1, min(tokens, USUAL_MICRO_BATCH) + 1)]
    cases = {case for each in files for case in each.cases(*steps, Prompt(USUAL_MICRO_BATCH), Prompt(LONG_PROMPT))}

    # A gate that has no say on these cases would gain little, and its patch could make the second build minutes longer.
    reached = [gate for gate in space.gates if any(space.reaches_case(gate, case) for case in cases)]
    others = [gate for gate in reached if not any(space.reaches(gate, op) for op in FLASH_ATTENTION_OPS)]
    if others == reached or (budget_s or 0) >= _ATTENTION_BUDGET_S:
        return GateChoice([gate.name for gate in reached], [])
    note = (
        "Flash attention's gates: they take minutes more, and may gain a few percent on long prompts. "
        f"A --budget of {_ATTENTION_BUDGET_S} s or more tunes them too."
    )
    return GateChoice([gate.name for gate in others], [note])
