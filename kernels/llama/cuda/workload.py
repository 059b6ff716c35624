"""The cases by which a tune decides llama.cpp's CUDA gates, and how often each model runs them."""

from collections.abc import Sequence

from kernels.llama.cuda.bench import needs_mmq
from search_spaces.attention import ATTENTION_OPS, MAX_DEPTH
from search_spaces.catalog.cuda_gates import CUTOFFS
from search_spaces.models.scenarios import MICRO_BATCHES, Generation, Prompt, Scenario, SpeculativeStep
from search_spaces.models.workloads import Model, load_models
from search_spaces.space import Space
from search_spaces.work import DENSE_OPS, ROUTER_TYPE, Case, Workload

BATCHES = tuple(range(1, 9))
# Every tune times the cases of these scenarios. A prompt or several slots run the same matmuls at these batches.
SCENARIOS = (Generation(), *map(SpeculativeStep, BATCHES[1:]))
# By cutoff, the batches above 8 that are timed for the types whose default uses it.
_LARGER_BATCHES = {name: cutoff.larger_batches for name, cutoff in CUTOFFS.items()}
FEW_BATCHES = tuple(sorted({batch for batches in _LARGER_BATCHES.values() for batch in batches}))
# A dense matmul has one tile width from 128 tokens on, whereas an expert's goes on growing with the batch.
_DENSE_MICRO_BATCHES = (32, 64, 512, 2048)
# Only the smallest model is timed at this batch, since it takes as long as all smaller batches together.
_LARGEST_BATCH = 4096
_DEPTHS = (0, 512, 2048, 4096, 8192, 16384, 24576, MAX_DEPTH)
# The MMA kernel first converts a quantized cache to F16, so there the vector kernel may win on more tokens.
_ATTENTION_BATCHES = {"F16": (1, 2), "Q8_0": (1, 2, 3, 4)}
ATTENTION_SCENARIOS = (
    *(
        (SpeculativeStep if batch > 1 else Generation)(batch, depth=depth, kv_type=kv_type)
        for kv_type, batches in _ATTENTION_BATCHES.items()
        for batch in batches
        for depth in _DEPTHS
    ),
    *map(Prompt, (*MICRO_BATCHES, _LARGEST_BATCH)),
    # The causal mask hides less of each later micro-batch, so whole tiles gain less there.
    *(Prompt(batch, depth=length - batch) for batch in (1024, 2048) for length in (4096, 8192)),
    Prompt(1024, depth=1024),
)
# A tune of the default models also times the attention of these, which have the other common shapes.
FURTHER_MODELS = ("Qwen3.5-9B", "Qwen3.5-0.8B", "Qwen3.5-27B", "gpt-oss-20b")


def workload_for(space: Space, types: Sequence[str], models: Sequence[Model]) -> Workload:
    """Return the models' matmuls of these types, and their routers."""
    workload: Workload = ()
    for name in types:
        defaults = space.default_values(Case("matmul", name, 1 << 18, 4096, 1))
        larger = sorted({batch for gate, batches in _LARGER_BATCHES.items() if defaults.get(gate) for batch in batches})
        holding = [model for model in models if Generation().uses(model, name)]
        lacks_mmq = any(cutoff.bisected and defaults.get(gate) == 0 for gate, cutoff in CUTOFFS.items())
        for model in holding:
            has_experts = any(use.case.experts for use in Generation().uses(model, name))
            prompts = [*(MICRO_BATCHES if has_experts else _DENSE_MICRO_BATCHES)]
            prompts += [_LARGEST_BATCH] * (model is min(holding, key=_largest_dense_matrix))
            scenarios: list[Scenario] = [*SCENARIOS, *map(SpeculativeStep, larger), *map(Prompt, prompts)]
            uses = (use for scenario in scenarios for use in scenario.uses(model, name))
            workload += tuple(use for use in uses if not (lacks_mmq and needs_mmq(use.case)))
    return workload + tuple(use for model in models for each in SCENARIOS for use in each.uses(model, ROUTER_TYPE))


def _largest_dense_matrix(model: Model) -> int:
    return max((case.rows * case.cols for case in model.ops if case.op in DENSE_OPS[:-1]), default=1 << 62)


def bisection_workloads(workload: Workload, models: Sequence[Model]) -> dict[str, Workload]:
    """For each cutoff that is found by bisection, return the uses at the batches that the workload lacks."""
    timed = {(use.model, use.case.type, use.case.batch) for use in workload}
    kinds = dict.fromkeys((use.model, use.case.type) for use in workload if use.case.op in DENSE_OPS)
    by_name = {model.name: model for model in models}
    workloads: dict[str, Workload] = {}
    for gate, cutoff in CUTOFFS.items():
        further: Workload = ()
        for model, name, batch in ((*kind, batch) for kind in kinds for batch in cutoff.bisected):
            uses = () if (model, name, batch) in timed else Prompt(batch).uses(by_name[model], name)
            own = [use for use in uses if use.case.op in cutoff.ops]
            # The experts are left out, so the label must not pass the rest off as the whole prompt.
            further += tuple(
                use._replace(scenario=f"{use.scenario}, no experts") if len(own) < len(uses) else use for use in own
            )
        workloads |= {gate: further} if further else {}
    return workloads


def attention_workload(space: Space, models: Sequence[Model]) -> Workload:
    """Return the models' attention and gated delta net, but not an op whose gate is skipped or not tuned."""
    ops = [op for op in ATTENTION_OPS if any(space.reaches(group.lead, op) for group in space.groups)]
    if {model.dimensions for model in models} == {model.dimensions for model in load_models(())}:
        models = [*models, *load_models(FURTHER_MODELS)]
    uses = (use for model in models for scenario in ATTENTION_SCENARIOS for use in scenario.attention_uses(model))
    return tuple(use for use in uses if use.case.op in ops)
