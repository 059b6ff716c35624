import math
import re
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from kernels.llama import synthetic
from search_spaces.errors import InputError
from search_spaces.models.dimensions import catalogue
from search_spaces.models.mixes import quantized
from search_spaces.models.workloads import asked_types, in_asked_mixes, load_models, uses_of
from search_spaces.weight_types import MIXES
from tests.stand_ins.small_models import LAYOUTS, shrunk

QUANTIZE = Path(__file__).parents[3] / ".conda/llama/bin/llama-quantize"
SUPPORTED = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")


def chosen(names, types):
    models = in_asked_mixes(load_models(names), types)
    return [model.name for model in models], types and asked_types(types, SUPPORTED, models)


def test_q4_k_m_gives_more_bits_to_lm_head_and_to_half_of_the_values_and_down_matrices():
    tensors = quantized(catalogue()["Llama-3.1-8B"], "Q4_K_M")
    names = Counter(tensor.name.split(".")[-2] for tensor in tensors if tensor.type == "Q6_K")
    assert names == {"output": 1, "attn_v": 16, "ffn_down": 16}


def test_iq2_m_gives_more_bits_to_as_many_down_matrices_as_an_eighth_of_the_layers():
    tensors = quantized(catalogue()["Qwen3.6-35B-A3B"], "IQ2_M")
    raised = {tensor.name for tensor in tensors if "ffn_down" in tensor.name and tensor.type == "IQ3_S"}
    whole_layers = {f"blk.{layer}.ffn_down_{kind}.weight" for layer in (0, 1) for kind in ("exps", "shexp")}
    assert raised == whole_layers | {"blk.2.ffn_down_exps.weight"}


@pytest.mark.parametrize(
    ("name", "billions"),
    [("Gemma-4-31B", 30.7), ("Gemma-4-26B-A4B", 25.2), ("gpt-oss-20b", 20.9), ("gpt-oss-120b", 116.8)],
)
def test_a_catalogue_model_has_its_published_number_of_weights(name, billions):
    assert round(sum(math.prod(tensor.shape) for tensor in quantized(catalogue()[name], "F16")) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("names", "types", "expected"),
    [
        (["Llama-3.1-8B"], ["q4_k_m"], (["Llama-3.1-8B Q4_K_M"], ["Q4_K", "Q6_K"])),
        (["Llama-3.1-8B"], ["Q4_0", "Q4_K_S"], (["Llama-3.1-8B", "Llama-3.1-8B Q4_K_S"], ["Q4_0", *SUPPORTED[3:]])),
        (["gpt-oss-20b"], ["Q4_K_M"], (["gpt-oss-20b Q4_K_M"], ["Q5_0", "Q8_0", "Q4_K"])),
        (["Qwen3.5-9B"], ["Q8_0"], (["Qwen3.5-9B"], ["Q8_0"])),
        (["Qwen3.5-9B", "Qwen3-32B"], [], (["Qwen3.5-9B Q4_K_M", "Qwen3-32B"], [])),
    ],
)
def test_the_types_that_are_asked_for_decide_the_mixes(names, types, expected):
    assert chosen(names, types) == expected


def test_a_mix_of_types_that_the_kernels_lack_is_refused_with_those_that_they_have():
    with pytest.raises(InputError, match=r"no type 'Q3_K_M'; choose from Q4_0, .* the mixes Q4_K_S, Q4_K_M, Q5_K_S"):
        chosen([], ["Q3_K_M"])


def test_a_model_in_a_mix_runs_each_matrix_in_one_type_only():
    (model,) = in_asked_mixes(load_models(["Llama-3.1-8B"]), ["Q4_K_M"])
    downs = [use for name in SUPPORTED for use in uses_of(model, name, [1]) if use.case.cols == 14336]
    assert [(use.case.type, use.per_step) for use in downs] == [("Q4_K", 16), ("Q6_K", 16)]


def types_by_llama_quantize(path, mix):
    log = subprocess.run([QUANTIZE, "--dry-run", path, mix], capture_output=True, text=True, check=True).stderr
    lines = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) .*type = +(\w+),(?:.*\((\w+)\))?", log, re.MULTILINE)
    return {name: (new or old).upper() for name, old, new in lines}


@pytest.mark.skipif(not QUANTIZE.exists(), reason="llama.cpp is not in .conda/llama; run .ci/llama-bench")
@pytest.mark.parametrize(
    "mixes", [pytest.param(["Q4_K_M"], marks=pytest.mark.slow), pytest.param(MIXES, marks=pytest.mark.matrix)]
)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_tensor_has_the_type_that_llama_quantize_gives_it(tmp_path, name, mixes):
    model = replace(shrunk(name), layers=24)
    synthetic.write_model(tmp_path / "m.gguf", model, "F16")
    for mix in mixes:
        ours = {tensor.name: tensor.type for tensor in quantized(model, mix)}
        assert ours == types_by_llama_quantize(tmp_path / "m.gguf", mix), mix
