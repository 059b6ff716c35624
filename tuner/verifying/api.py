"""Time whole models with and without a table's rules, and withdraw the rules that slow a model down."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from db.store import Store
from kernels.devices.discovery import Device
from kernels.devices.other_programs import GpuProcessMonitor
from kernels.devices.selection import find_device
from kernels.llama.sites.lookup import supported_types
from kernels.llama.source import Tree, open_tree
from reports.text import joined
from search_spaces.errors import InputError
from search_spaces.models.workloads import Model, load_models
from search_spaces.records.results import StoredRun
from search_spaces.records.table import Table
from search_spaces.records.verification import ModelRun, ModelSetup
from tuner.arguments import listed
from tuner.deciding.by_type import TypeResult, decide_types, judged_again
from tuner.deciding.changes import Policy
from tuner.deciding.decide import decide, table_of
from tuner.deciding.whole_models import current_runs, latest_series, open_tests
from tuner.progress import Listener
from tuner.results.lookup import Found, find, whole_run_id
from tuner.results.patching import require_same_kernels
from tuner.tuning.exclusive_use import sole_use
from tuner.verifying.model_tests import Serving, checked_serving
from tuner.verifying.verified_models import QuantizedModel, choose_models
from tuner.verifying.verifier import Subject, Verifier

# After a rule is withdrawn, the remaining rules are built and timed again, up to this many passes.
_PASSES = 3
# With no budget, an undecided test is repeated only if all models can end within the first time. Every model that was
# named is timed, but a default one begins only if it can end within the second.
_USUAL_TIME_S, _DEFAULT_MODELS_S = 240, 280


def verify(
    device: str | None = None,
    *,
    source: str | Path | None = None,
    models: str | Path | Sequence[str | Path] = (),
    types: str | Sequence[str] = (),
    flash_attention: bool = True,
    slots: int | None = None,
    kv_type: str | None = None,
    draft: str | Path | None = None,
    joint_with: str | Sequence[str] = (),
    budget_s: float | None = None,
    fresh: bool = False,
    db: str | Path | None = None,
    listener: Listener | None = None,
) -> Table:
    """Time whole models with and without a CUDA device's table, withdraw rules that lose, and return the table.

    With `joint_with`, the table is the one that the device shares with those other cards of its architecture.
    """
    listener = listener or Listener()
    if budget_s is not None and not budget_s > 0:
        raise InputError(f"a budget of {budget_s:g} s leaves no time; give a positive number of seconds")
    serving = checked_serving(flash_attention, slots, kv_type, draft)
    card = find_device(device)
    if card.api != "cuda":
        raise InputError(f"verify builds llama.cpp for CUDA, and {card.address} is not CUDA; pass --device cuda:N")
    names = [str(each) for each in listed(models)]
    request = Request(
        card=card, source=source, models=load_models(names) if names else [], types=listed(types), serving=serving,
        joint_with=listed(joint_with), budget_s=budget_s, fresh=fresh, listener=listener,
    )  # fmt: skip
    with Store(db) as store:
        return run_request(store, request)


@dataclass(frozen=True, kw_only=True)
class Request:
    card: Device
    source: str | Path | None
    models: Sequence[Model]
    types: Sequence[str] = ()
    serving: Serving
    joint_with: Sequence[str] = ()
    budget_s: float | None
    fresh: bool
    listener: Listener
    # Whether to time complete builds, and to keep only the rules for the models' own types.
    is_complete: bool = False


def run_request(store: Store, request: Request) -> Table:
    card, listener = request.card, request.listener
    found = find(store, card.name, for_source=True)
    if found.table.backend != "llama-cuda":
        raise InputError(f"{card.name}'s latest table is not for llama.cpp's kernels; run `gatetune tune` first")
    tree = open_tree(request.source, listener.say)
    require_same_kernels(found.table, tree)
    others = _other_cards(store, found, request.joint_with)
    run = whole_run_id(store, found)
    stored = store.stored_run(run)
    series = max((each.setup.series for each in stored.verifications), default=0) + request.fresh
    table, decider = found.table, _Decider(others)
    if stored.verifications or others:
        # Decide again, since an earlier release may have marked rules as verified by a weaker test.
        table = decider.table(replace(stored, verifications=()) if request.fresh else stored)
    chosen = choose_models(table, stored.space, request.models, request.types, supported_types(tree), card.memory_bytes)

    with sole_use(card.address, listener.say) as monitor:
        timer = _ModelTimer(store, run, monitor, listener, _Budget(request))
        timed: list[ModelSetup] = []
        for passes in range(_PASSES + 1):
            runs = [each for each in latest_series(stored.verifications) if each.setup.series == series]
            runs = current_runs(runs, table.changed)
            todo = [(each, _setup(each, table, series, request)) for each in chosen]
            todo = [(each, setup) for each, setup in todo if setup.rules and not _is_settled(setup, runs)]
            new = [(each, setup) for each, setup in todo if setup not in timed]
            if not new or passes == _PASSES or not timer.budget.allows_model():
                break
            timed += [setup for _, setup in new]
            patched_in = for_models(table, [*chosen, *_draft_of(request, tree)]) if request.is_complete else table
            subject = Subject(
                card=card, tree=tree, stored_run=stored, table=patched_in, is_complete=request.is_complete
            )
            timer.time_models(Verifier(subject, chosen, request.serving, listener), new, runs)
            stored = store.stored_run(run)
            table = decider.table(stored)
            store.save_table(run, decide(stored) if others else table)
        if not others:
            store.save_table(run, table)
    if todo:
        left = ", ".join(str(each) for each, _ in todo)
        listener.say(f"Stopped before these were settled: {left}. Run verify again without --fresh to go on.")
    return table


def for_models(table: Table, models: Sequence[QuantizedModel]) -> Table:
    """Return the table with only the rules for these models' types."""
    types = {name for each in models for name in each.case_types}
    return replace(table, rules=tuple(rule for rule in table.rules if rule.type in types))


def _draft_of(request: Request, tree: Tree) -> list[QuantizedModel]:
    return [QuantizedModel.of_file(draft, supported_types(tree))] if (draft := request.serving.draft) else []


def _other_cards(store: Store, own: Found, names: Sequence[str]) -> list[StoredRun]:
    others = [
        each for each in (find(store, name, for_source=True) for name in names) if each.table.device != own.table.device
    ]
    for table in (each.table for each in others):
        if (table.arch, table.digest) != (own.table.arch, own.table.digest):
            raise InputError(
                f"{table.device} cannot share a table with {own.table.device}, since it has another architecture or "
                "was tuned on other kernels; leave it out, or tune both on one source"
            )
    return [each.stored_run() for each in others]


def _setup(quantized: QuantizedModel, table: Table, series: int, request: Request) -> ModelSetup:
    return ModelSetup(
        series=series,
        model=quantized.model.name,
        quant=quantized.quant,
        layers=quantized.dimensions.layers if quantized.dimensions else None,
        flash_attention=request.serving.flash_attention,
        rules=quantized.rules_in(table),
        digest=quantized.model.digest,
        serving=joined(
            ", ",
            str(request.serving),
            "complete builds" * request.is_complete,
            "few tests" * (not quantized.is_thorough),
        ),
        types=quantized.case_types,
    )


def _is_settled(setup: ModelSetup, runs: Sequence[ModelRun]) -> bool:
    others = [run for run in runs if run.setup != setup]
    return any(run.setup == setup and not open_tests(run, others, Policy()) for run in runs)


class _Decider:
    """Decides a card's table, or the one that it shares with other cards, as its whole-model results come in."""

    def __init__(self, others: Sequence[StoredRun]) -> None:
        self._others = others
        self._results: list[TypeResult] = []

    def table(self, stored: StoredRun) -> Table:
        runs, policy = [stored, *self._others], Policy()
        self._results = list(judged_again(self._results, runs, policy) if self._results else decide_types(runs, policy))
        return table_of(runs, self._results)


class _Budget:
    """Shares out the time after the first builds, so that no repeated timing keeps a model from being timed once."""

    def __init__(self, request: Request) -> None:
        self._blocks_s = request.budget_s or _USUAL_TIME_S
        self._models_s = request.budget_s or (math.inf if request.models or request.types else _DEFAULT_MODELS_S)
        self._start = self._block_start = 0.0
        # These are the seconds that each model took up to the end of its first block, its checks included.
        self._first_blocks_s: list[float] = []

    def start(self) -> None:
        """Begin to time a block, and the budget itself on the first call."""
        self._block_start = time.monotonic()
        self._start = self._start or self._block_start

    def end_block(self, is_first: bool) -> None:
        if is_first:
            self._first_blocks_s.append(time.monotonic() - self._block_start)
        self.start()

    def allows_model(self) -> bool:
        """Whether another model may begin. The first always may."""
        return not self._first_blocks_s or self._end_after(1) <= self._models_s

    def allows_block(self, models_left: int) -> bool:
        """Whether a further block still leaves time for the models that have not begun."""
        return self._end_after(1 + models_left) <= self._blocks_s

    def _end_after(self, blocks: int) -> float:
        return time.monotonic() - self._start + blocks * fmean(self._first_blocks_s)


@dataclass(frozen=True)
class _ModelTimer:
    """Times models in blocks of four llama-bench runs, and stores each block as it ends."""

    store: Store
    run: int
    monitor: GpuProcessMonitor
    listener: Listener
    budget: _Budget

    def time_models(
        self, verifier: Verifier, todo: Sequence[tuple[QuantizedModel, ModelSetup]], earlier: Sequence[ModelRun]
    ) -> None:
        self.budget.start()
        verifier.confirm_launches([quantized for quantized, _ in todo])
        self.budget.start()
        runs = list(earlier)
        for index, (quantized, setup) in enumerate(todo):
            if not self.budget.allows_model():
                return
            self.listener.say(f"Verifying {quantized}")
            self.listener.advance("Verifying", index, len(todo))
            others = [run for run in runs if run.setup != setup]
            begun = next((run for run in runs if run.setup == setup), None)
            model_run = begun or verifier.check(quantized, setup)
            runs = [*others, self._time_model(verifier, quantized, model_run, others, len(todo) - index - 1)]
        self.listener.advance("Verifying", len(todo), len(todo))

    def _time_model(
        self, verifier: Verifier, model: QuantizedModel, model_run: ModelRun, others: list[ModelRun], models_left: int
    ) -> ModelRun:
        tests = [test for test in model_run.cells if not test.turns] or open_tests(model_run, others, Policy())
        is_first = True
        with verifier.model_files(model, model_run) as paths:
            while tests and (is_first or self.budget.allows_block(models_left)):
                model_run = verifier.time(paths, model_run, tests, self.monitor)
                self.store.add_verification(self.run, model_run)
                self.budget.end_block(is_first)
                tests, is_first = open_tests(model_run, others, Policy()), False
        return model_run
