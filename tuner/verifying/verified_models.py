"""Choose the models that `verify` runs, and the weight types of each synthetic one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from kernels.llama import synthetic
from kernels.llama.cuda.workload import ATTENTION_SCENARIOS, FURTHER_MODELS, SCENARIOS
from search_spaces.attention import ATTENTION_OP
from search_spaces.errors import InputError
from search_spaces.models.dimensions import Dimensions
from search_spaces.models.scenarios import MICRO_BATCHES, Prompt, Scenario
from search_spaces.models.workloads import Model, in_mix, load_model, load_models, split_mixes
from search_spaces.records.table import Rule, Table
from search_spaces.space import Setting, Space
from search_spaces.weight_types import MIXES, choose_types, in_ggml_order
from search_spaces.work import MIXED, ROUTER_TYPE, Case
from tuner.deciding.whole_models import as_setting

# With no options, the first of these runs in every type that has a changed rule, and the others in one type each.
DEFAULT_MODELS = ("Llama-3.1-8B", "Qwen3-0.6B", "Qwen3-30B-A3B")
# The first and the last also run in this mix, with every test, if it holds a type that has a changed rule.
_USUAL_MIX = "Q4_K_M"
# They are then cut to this many layers. Every layer launches the same kernels, so more would mostly take longer.
_DEFAULT_LAYERS = 12
MAX_SYNTHETIC_BYTES = 5 << 30


@dataclass(frozen=True)
class QuantizedModel:
    """One model in one quantization. A synthetic model has `dimensions`, and a user's file has none."""

    model: Model
    quant: str
    # Its quantized types.
    types: tuple[str, ...]
    dimensions: Dimensions | None
    # Whether it gets every test, and not only the few that show each of its rules.
    is_thorough: bool = True

    @classmethod
    def of_file(cls, model: Model, supported: Sequence[str]) -> Self:
        return cls(model, MIXED, tuple(in_ggml_order(model.types.intersection(supported))), None)

    @classmethod
    def of_catalogue(cls, model: Model, quant: str, dimensions: Dimensions, *, is_thorough: bool = True) -> Self:
        """Return the synthetic model with these dimensions, which may have fewer layers than the catalogue's."""
        return cls(model, quant, tuple(in_ggml_order(synthetic.types_in(dimensions, quant))), dimensions, is_thorough)

    def __str__(self) -> str:
        return f"{self.model.name} {self.quant}" if self.dimensions else self.model.name

    @cached_property
    def _counted(self) -> Model:
        """The model with the types that its file has."""
        return in_mix(replace(self.model, dimensions=self.dimensions), self.quant) if self.dimensions else self.model

    def cases(self, *scenarios: Scenario) -> list[Case]:
        """Return the model's cases in the scenarios, of the ops that some gate chooses a kernel for."""
        model = self._counted
        uses = [use for each in scenarios for name in (*self.types, ROUTER_TYPE) for use in each.uses(model, name)]
        uses += [use for each in scenarios for use in each.attention_uses(model)]
        return list(dict.fromkeys(use.case for use in uses))

    @property
    def attention(self) -> list[Case]:
        """The attention of each kind of layer, whether or not a gate has a say on it."""
        return [case for case in self._counted.ops if case.op == ATTENTION_OP]

    @cached_property
    def _usual_cases(self) -> list[Case]:
        return self.cases(*SCENARIOS, *map(Prompt, MICRO_BATCHES), *ATTENTION_SCENARIOS)

    @property
    def case_types(self) -> tuple[str, ...]:
        return tuple(in_ggml_order(case.type for case in self._usual_cases))

    def rules_in(self, table: Table) -> tuple[Setting, ...]:
        """Return the table's changed rules for this model's types."""
        return tuple(as_setting(rule) for rule in table.changed if rule.type in self.case_types)

    def is_reached_by(self, rule: Rule, space: Space) -> bool:
        return any(is_under(rule, space, case) for case in self._usual_cases)


def is_under(rule: Setting, space: Space, case: Case) -> bool:
    return rule.covers(rule.gate, case) and space.reaches_case(space.by_name[rule.gate], case)


def choose_models(
    table: Table, space: Space, models: Sequence[Model], types: Sequence[str], supported: Sequence[str], card_bytes: int
) -> list[QuantizedModel]:
    """Return every named model in every named type, or with neither named, enough default models to test each rule."""
    if not table.changed:
        raise InputError(f"no rule for {table.device} differs from the default, so there is nothing to verify")
    changed = in_ggml_order(name for name in supported if any(rule.type == name for rule in table.changed)) or ["Q4_0"]
    mixes, single_types = split_mixes(types)
    asked, limit = [*choose_types(single_types, supported), *mixes], min(MAX_SYNTHETIC_BYTES, card_bytes // 2)

    def quantized(model: Model, quant: str) -> QuantizedModel:
        assert model.dimensions is not None
        layers = model.dimensions.layers if models or types else min(_DEFAULT_LAYERS, model.dimensions.layers)
        dimensions = synthetic.fitted(replace(model.dimensions, layers=layers), quant, limit)
        return QuantizedModel.of_catalogue(
            model, quant, dimensions, is_thorough=bool(models or types) or quant in MIXES
        )

    chosen = []
    for model in models or map(load_model, DEFAULT_MODELS):
        if model.dimensions is None:
            chosen.append(QuantizedModel.of_file(model, supported))
        else:
            chosen += [quantized(model, name) for name in asked or [*filter(None, [model.dimensions.mix])] or changed]
    if not any(each.is_reached_by(rule, space) for each in chosen for rule in table.changed) and (models or types):
        raise InputError(f"no changed rule reaches these models; give one with {' or '.join(changed)} matrices")
    if models or types:
        return chosen
    usual = [quantized(load_model(name), _USUAL_MIX) for name in DEFAULT_MODELS[::2] if MIXES[_USUAL_MIX] in changed]
    tuned = [*load_models(()), *load_models(FURTHER_MODELS)]
    further = [quantized(model, changed[0]) for model in tuned if model.name not in DEFAULT_MODELS]
    return _default_selection(usual, [*chosen, *further], table, space)


def _default_selection(
    usual: Sequence[QuantizedModel], candidates: Sequence[QuantizedModel], table: Table, space: Space
) -> list[QuantizedModel]:
    """Take each later model in the type where it gains least, the first in every type, and one for any rule left."""

    def worst_predicted_speedup(candidate: QuantizedModel) -> float:
        own = [gain for gain in table.gains if (gain.model, gain.quant) == (candidate.model.name, candidate.quant)]
        return min(((gain.interval or (gain.gain,))[0] for gain in own if gain.gain != 1), default=float("inf"))

    chosen, held = list(usual), {name for each in usual for name in each.types}
    for name in DEFAULT_MODELS[1:]:
        if all(each.model.name != name for each in usual):
            chosen.append(min((each for each in candidates if each.model.name == name), key=worst_predicted_speedup))
    chosen += [each for each in candidates if each.model.name == DEFAULT_MODELS[0] and each.quant not in held]
    for rule in table.changed:
        if not any(each.is_reached_by(rule, space) for each in chosen):
            chosen += [each for each in candidates if each.is_reached_by(rule, space)][:1]
    return chosen
