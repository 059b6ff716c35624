"""Give a catalogue model's matrices the types that llama-quantize would, for a mix such as Q4_K_M or a single type."""

from collections.abc import Callable
from typing import NamedTuple

from search_spaces.models.architectures import tensors_of
from search_spaces.models.dimensions import Dimensions
from search_spaces.models.gguf_header import Tensor
from search_spaces.weight_types import MIXES, WEIGHT_TYPES

# A row that a type's blocks cannot fill gets a type with blocks of 32 values. The IQ types get IQ4_NL.
_SMALLER_BLOCKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class _Position(NamedTuple):
    """Where a matrix stands among the model's matrices of its kind."""

    number: int
    total: int

    def in_first(self, parts: int) -> bool:
        return self.number < self.total // parts

    @property
    def at_either_end(self) -> bool:
        return self.in_first(8) or self.number >= 7 * self.total // 8

    @property
    def is_sensitive(self) -> bool:
        """The first and the last eighth count as sensitive, and every third matrix between them."""
        return self.at_either_end or (self.number - self.total // 8) % 3 == 2


def quantized(model: Dimensions, quant: str) -> list[Tensor]:
    """Return the model's tensors in a mix, or in one type as `llama-quantize --pure` gives it."""
    tensors = tensors_of(model, "")
    choose = _chooser(model, quant, tensors) if quant in MIXES else lambda _: quant
    return [each if each.type else each._replace(type=_fitting(choose(each), each.shape[0])) for each in tensors]


def _fitting(weight_type: str, cols: int) -> str:
    smaller = "IQ4_NL" if weight_type.startswith("IQ") else _SMALLER_BLOCKS.get(weight_type, "Q4_0")
    return next(name for name in (weight_type, smaller, "F16") if cols % WEIGHT_TYPES[name].block_values == 0)


def _chooser(model: Dimensions, mix: str, tensors: list[Tensor]) -> Callable[[Tensor], str]:
    usual = MIXES[mix]
    values = [each.name for each in tensors if each.name.endswith((".attn_v.weight", ".attn_qkv.weight"))]
    downs = sorted((int(t.name.split(".")[1]), t.name) for t in tensors if ".ffn_down" in t.name and not t.type)

    def choose(tensor: Tensor) -> str:
        *block, name, _ = tensor.name.split(".")
        if name == "output" or (model.tied and name.endswith("token_embd")):
            is_odd = tensor.shape[0] % WEIGHT_TYPES[usual].block_values
            return "Q8_0" if mix == "MXFP4_MOE" or is_odd else "Q5_K" if mix == "IQ2_M" else "Q6_K"
        if mix == "MXFP4_MOE":
            return usual if name.endswith("_exps") else "Q8_0"
        if name.endswith("token_embd"):
            return "IQ3_S" if mix == "IQ2_M" else usual
        if model.experts == 8 and (special := _for_eight_experts(mix, name)):
            return special
        if tensor.name in values:
            return _for_values(mix, _Position(values.index(tensor.name), len(values)), model) or usual
        number = int(block[1])
        if mix == "IQ2_M" and name.startswith("ffn_down"):
            # This mix alone counts the down matrices, by layer and name. A layer with a shared expert has two.
            number = downs.index((number, tensor.name))
        return _for_others(mix, name, _Position(number, model.layers), model) or usual

    return choose


def _for_eight_experts(mix: str, name: str) -> str | None:
    """Mixtral's attention is so small a part of it that it gets more bits."""
    if name in ("attn_k", "attn_v", "attn_qkv"):
        return "Q4_K" if mix == "IQ2_M" else "Q8_0"
    if name == "attn_output":
        return MIXES[mix] if mix in ("Q2_K_S", "Q3_K_L") else "Q5_K"
    return None


def _for_values(mix: str, position: _Position, model: Dimensions) -> str | None:
    is_grouped = model.heads // model.attention_of(0)[0] >= 4
    return {
        "IQ2_M": "Q4_K" if is_grouped or model.experts >= 4 else "IQ3_S",
        "Q2_K_S": "Q4_K" if is_grouped else None,
        "IQ3_XS": "Q4_K" if is_grouped else None,
        "IQ3_M": "Q4_K",
        "Q3_K_M": "Q5_K" if position.number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if position.number < 4 else None,
        "Q4_K_M": "Q6_K" if position.is_sensitive else None,
        "Q5_K_M": "Q6_K" if position.is_sensitive else None,
    }.get(mix)


def _for_others(mix: str, name: str, layer: _Position, model: Dimensions) -> str | None:
    if name == "attn_output":
        return {"IQ2_M": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix)
    if name.startswith("ffn_down"):
        types = {"Q3_K_M": "Q5_K" if layer.in_first(16) else "Q4_K", "Q3_K_L": "Q5_K"}
        if layer.is_sensitive:
            types |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"} | ({"IQ3_M": "Q4_K"} if model.experts == 8 else {})
        if layer.in_first(8):
            types |= {"IQ2_M": "IQ3_S", "Q2_K_S": "Q4_K", "IQ3_M": "Q4_K", "Q4_K_S": "Q5_K"}
        return types.get(mix)
    is_lowered = name in ("attn_q", "attn_k") or (name.startswith(("ffn_gate", "ffn_up")) and not layer.at_either_end)
    return "IQ3_XXS" if mix == "IQ3_XS" and is_lowered else None
