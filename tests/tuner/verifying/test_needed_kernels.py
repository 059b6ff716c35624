from dataclasses import replace

import pytest

from search_spaces.models.scenarios import Generation
from search_spaces.models.workloads import load_model
from tuner.verifying.needed_kernels import needed_for
from tuner.verifying.verified_models import QuantizedModel


def synthetic(name):
    model = load_model(name)
    return QuantizedModel(model, "Q4_0", ("Q4_0",), model.dimensions)


@pytest.mark.parametrize(
    ("names", "arch", "head_sizes", "heads_per_tile"),
    [
        (["Llama-3.2-3B", "Qwen3.5-27B"], "sm_90", (128, 256), (4, 8)),
        (["OLMoE-1B-7B"], "sm_75", (128,), (1,)),
        (["Llama-3.1-8B"], "sm_70", (128,), ()),
        (["Gemma-4-31B"], "sm_90", (256, 512), ()),
    ],
)
def test_attention_kernels_are_left_out_only_where_dispatch_is_known(names, arch, head_sizes, heads_per_tile):
    needed = needed_for(list(map(synthetic, names)), [Generation()], arch)
    assert (needed.head_sizes, needed.heads_per_tile) == (head_sizes, heads_per_tile)


def test_a_users_file_gets_every_attention_kernel():
    models = [synthetic("Llama-3.1-8B"), replace(synthetic("Llama-3.2-1B"), dimensions=None)]
    needed = needed_for(models, [Generation()], "sm_90")
    assert (needed.head_sizes, needed.heads_per_tile) == ((), ())
