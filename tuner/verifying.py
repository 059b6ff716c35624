"""`verify`: choose the models that a table reaches, have them timed, and withdraw the rules that lose."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from db.store import Store
from kernels.devices import Device, find_device
from kernels.llama import cuda_job, sites, synthetic
from kernels.llama.source import Tree, open_tree
from search_spaces.errors import InputError
from search_spaces.models import Model, load_models
from search_spaces.table import Table
from search_spaces.verification import ModelSetup
from search_spaces.weight_types import choose_types, in_ggml_order
from search_spaces.work import MIXED
from tuner.arguments import listed
from tuner.deciding.decide import decide
from tuner.deciding.whole_models import as_setting
from tuner.holding import sole_use
from tuner.patching import require_same_kernels
from tuner.progress import Listener
from tuner.results import find, stored_run
from tuner.verifier import QuantizedModel, Verifier

DEFAULT_MODELS = ("Llama-3.2-1B", "Llama-3.1-8B", "Qwen3-30B-A3B")
MAX_SYNTHETIC_BYTES = 5 << 30
# After a withdrawal the remaining rules are built and timed again, this often at most.
_PASSES = 3


def verify(
    device: str | None = None,
    *,
    source: str | Path | None = None,
    models: str | Path | Sequence[str | Path] = (),
    types: str | Sequence[str] = (),
    flash_attention: bool = True,
    fresh: bool = False,
    db: str | Path | None = None,
    listener: Listener | None = None,
) -> Table:
    """Time whole models with and without a CUDA device's table, withdraw rules that lose, and return the table."""
    listener = listener or Listener()
    card = find_device(device)
    if card.api != "cuda":
        raise InputError(f"verify builds llama.cpp for CUDA, and {card.address} is not CUDA; pass --device cuda:N")
    loaded = load_models([str(each) for each in listed(models)] or DEFAULT_MODELS)
    with Store(db) as store:
        found = find(store, card.name, for_source=True)
        if found.table.kernels != cuda_job.KERNELS:
            raise InputError(f"{card.name}'s latest table is not for llama.cpp's kernels; run `gatetune tune` first")
        tree = open_tree(source, listener.say)
        require_same_kernels(found.table, tree)
        run = stored_run(store, found)
        recording = store.recording(run)
        series = max((each.setup.series for each in recording.verifications), default=0) + fresh
        table = decide(replace(recording, verifications=())) if fresh else found.table
        chosen = _in_quants(table, tree, card, loaded, listed(types))

        with sole_use(card.address, listener.say) as lookout:
            for _ in range(_PASSES):
                done = [each.setup for each in recording.verifications]
                setups = [(each, _setup(each, table, series, flash_attention)) for each in chosen]
                todo = [(each, setup) for each, setup in setups if setup not in done and setup.rules]
                if not todo:
                    break
                verifier = Verifier(card, tree, recording, table, chosen, flash_attention, listener)
                for model_run in verifier.run(todo, lookout):
                    store.add_verification(run, model_run)
                recording = store.recording(run)
                table = decide(recording)
                store.save_table(run, table)
        return table


def _in_quants(
    table: Table, tree: Tree, card: Device, models: Sequence[Model], types: Sequence[str]
) -> list[QuantizedModel]:
    if not table.changed:
        raise InputError(f"no rule for {table.device} differs from shipped, so there is nothing to verify")
    supported = sites.supported_types(tree)
    changed = in_ggml_order(rule.type for rule in table.changed if rule.type in supported) or ["Q4_0"]
    limit = min(MAX_SYNTHETIC_BYTES, card.memory_bytes // 2)
    chosen = []
    for model in models:
        if model.dimensions is None:
            chosen.append(QuantizedModel(model, MIXED, tuple(in_ggml_order(model.types.intersection(supported))), None))
            continue
        for name in choose_types(types, supported) if types else changed:
            chosen.append(QuantizedModel(model, name, (name,), synthetic.fitted(model.dimensions, name, limit)))
    if not any(_setup(quantized, table, 0, True).rules for quantized in chosen):
        raise InputError(f"no changed rule reaches these models; give one with {' or '.join(changed)} matrices")
    return chosen


def _setup(quantized: QuantizedModel, table: Table, series: int, flash_attention: bool) -> ModelSetup:
    types = {case.type for case in quantized.cases([1])}
    return ModelSetup(
        series=series,
        model=quantized.model.name,
        quant=quantized.quant,
        layers=quantized.dimensions.layers if quantized.dimensions else None,
        flash_attention=flash_attention,
        rules=tuple(as_setting(rule) for rule in table.changed if rule.type in types),
    )
