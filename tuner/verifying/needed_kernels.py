"""Work out which kernels and programs the builds need in order to run some models in some scenarios."""

from collections.abc import Collection, Sequence

from kernels.llama.building.attention_kernels import heads_per_tile
from kernels.llama.building.model_builds import Needed
from kernels.llama.building.toolkit import compute_capability
from kernels.llama.building.trimming import tile_widths
from kernels.llama.ops.known import odd_shape_cases
from search_spaces.attention import VECTOR_HEAD_SIZES
from search_spaces.models.scenarios import Scenario, Speculation
from search_spaces.weight_types import in_ggml_order
from tuner.verifying.verified_models import QuantizedModel

_TURING = 750


def needed_for(
    models: Sequence[QuantizedModel], scenarios: Collection[Scenario], arch: str, flash_attention: bool = True
) -> Needed:
    types = in_ggml_order(name for each in models for name in each.types)
    cases = [case for each in models for case in each.cases(*scenarios)]
    cases += [case for name in types for case in odd_shape_cases(name)]
    # A user's file may run any attention kernel, whereas a synthetic model's are known.
    layers = [case for each in models for case in each.attention] if all(each.dimensions for each in models) else []
    head_sizes = {int(case.dimension("head_size")) for case in layers}
    has_known_tiles = head_sizes <= set(VECTOR_HEAD_SIZES) and compute_capability(arch) >= _TURING
    return Needed(
        types=tuple(types),
        tile_widths=tile_widths(cases, arch),
        kv_types=tuple(sorted({each.kv_type for each in scenarios})) if flash_attention else (),
        head_sizes=tuple(sorted(head_sizes)),
        heads_per_tile=tuple(sorted(set(map(heads_per_tile, layers)))) if has_known_tiles else (),
        has_server=any(isinstance(each, Speculation) for each in scenarios),
    )
