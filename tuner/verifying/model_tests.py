"""Choose the scenarios in which `verify` times a model."""

from dataclasses import dataclass
from pathlib import Path

from kernels.llama.cuda.workload import ATTENTION_SCENARIOS, BATCHES, FEW_BATCHES
from search_spaces.attention import ATTENTION_OP
from search_spaces.catalog.cuda_gates import CUTOFFS
from search_spaces.errors import InputError
from search_spaces.models.scenarios import (
    MICRO_BATCHES,
    USUAL_KV_TYPE,
    USUAL_SLOTS,
    Generation,
    Prompt,
    Scenario,
    Slots,
    Speculation,
    SpeculativeStep,
    require_slots,
)
from search_spaces.models.workloads import Model, load_model
from search_spaces.records.table import Table
from search_spaces.space import Space
from search_spaces.work import Case
from tuner.verifying.verified_models import QuantizedModel, is_under

# llama.cpp's CUDA backend has flash attention for these by default.
KV_TYPES = ("F16", "BF16", "Q8_0", "Q4_0")
_USUAL_DEPTH = 4096
# A step of llama-server's speculative decoding checks one token and its default of three drafted ones.
_SPECULATED_BATCH = 4
# A model that does not get every test still gets these micro-batches.
_FEW_MICRO_BATCHES = (32, 64, 256, 512)
_FEW_CUTOFFS = {name for name, cutoff in CUTOFFS.items() if cutoff.larger_batches}
# Few tables change this batch, so it is usually a control.
_LIKELY_CONTROL = Prompt(FEW_BATCHES[1])


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How the models are served, as far as that changes the tests."""

    flash_attention: bool = True
    slots: int | None = None
    # The tokens that one request may have, if the user said.
    context: int | None = None
    kv_type: str = USUAL_KV_TYPE
    draft: Model | None = None

    def __str__(self) -> str:
        kv_type = self.kv_type if self.kv_type != USUAL_KV_TYPE else None
        given = {"slots": self.slots, "context": self.context, "KV": kv_type, "draft": self.draft and self.draft.digest}
        return ", ".join(f"{name} {value}" for name, value in given.items() if value)


def checked_serving(flash_attention: bool, slots: int | None, kv_type: str | None, draft: str | Path | None) -> Serving:
    require_slots(slots)
    kv_type = (kv_type or USUAL_KV_TYPE).upper()
    if kv_type not in KV_TYPES:
        raise InputError(
            f"verify cannot test the KV type {kv_type.lower()!r}; choose from {', '.join(KV_TYPES).lower()}"
        )
    if kv_type != USUAL_KV_TYPE and not flash_attention:
        raise InputError("verify tests other KV types only with flash attention; leave out one of the two options")
    model = None if draft is None else load_model(str(draft))
    if model and not model.path:
        raise InputError(f"the draft model must be a GGUF file, and {draft} is a name from the catalogue; give a file")
    return Serving(flash_attention=flash_attention, slots=slots, kv_type=kv_type, draft=model)


def scenarios_for(
    quantized: QuantizedModel, serving: Serving, table: Table, space: Space, *, can_speculate: bool
) -> list[Scenario]:
    """Return the model's tests. `can_speculate` says whether the tree's server can fix the rate of acceptance."""
    rules = quantized.rules_in(table)
    # These batches are tested only if a cutoff has moved to or from among them.
    cutoffs = [rule for rule in table.changed if rule.type in quantized.types and rule.gate in _FEW_CUTOFFS]
    few = (
        FEW_BATCHES
        if any(not 0 < int(each) <= BATCHES[-1] for rule in cutoffs for each in (rule.value, rule.shipped))
        else ()
    )
    micro_batches = MICRO_BATCHES if quantized.is_thorough else _FEW_MICRO_BATCHES
    scenarios: list[Scenario] = [*map(Prompt, (*BATCHES, *few)), _LIKELY_CONTROL, *map(Prompt, micro_batches)]
    scenarios += [*map(SpeculativeStep, (*BATCHES, *few)), Generation()]
    # A user's file is tested only with the KV types that its user has.
    kv_types = (
        {USUAL_KV_TYPE, serving.kv_type}
        if quantized.dimensions is None
        else {each.kv_type for each in ATTENTION_SCENARIOS}
    )
    deep = [each for each in ATTENTION_SCENARIOS if serving.flash_attention and each.kv_type in kv_types]
    deep = [each for each in deep if not isinstance(each, Prompt) and each.depth < (serving.context or 1 << 31)]
    for rule in (rule for rule in rules if space.reaches(space.by_name[rule.gate], ATTENTION_OP)):
        # The shallowest depth is the quickest to fill.
        scenarios += [each for each in deep if any(is_under(rule, space, case) for case in quantized.cases(each))][:1]
    if quantized.is_thorough:
        depth = min(_USUAL_DEPTH, (serving.context or 1 << 31) // 2)
        scenarios.append(Generation(depth=depth, kv_type=serving.kv_type))
        scenarios += [Slots(slots, kv_type=serving.kv_type) for slots in [serving.slots or USUAL_SLOTS] if slots > 1]
        # A synthetic model drafts with its own first layers. A recurrent state cannot take a draft back.
        has_draft = serving.draft or (quantized.dimensions and not quantized.dimensions.delta_heads)
        scenarios += [Speculation(_SPECULATED_BATCH, kv_type=serving.kv_type)] if can_speculate and has_draft else []
    return list(dict.fromkeys(scenarios))


def is_quick(scenario: Scenario) -> bool:
    """Whether a test needs no process of its own, no long prompt and no filled cache."""
    return scenario.program == Scenario.program and scenario.batch < MICRO_BATCHES[0] and not scenario.depth


def cases_in(quantized: QuantizedModel, draft: QuantizedModel | None, scenario: Scenario) -> list[Case]:
    """Return all cases that a test runs in its timed steps, those of the draft model included."""
    drafting = (draft or quantized).cases(Generation()) if isinstance(scenario, Speculation) else []
    return [*quantized.cases(scenario), *drafting]
