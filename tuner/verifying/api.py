"""Time whole models with and without a table's rules, and withdraw the rules that slow a model down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from db.store import Store
from kernels.devices.discovery import Device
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
from tuner.deciding.whole_models import current_runs, latest_series, open_tests, unconfirmed_slowdowns
from tuner.progress import Listener
from tuner.results.lookup import Found, find, whole_run_id
from tuner.results.patching import require_same_kernels
from tuner.tuning.exclusive_use import sole_use
from tuner.verifying.model_tests import Serving, checked_serving
from tuner.verifying.model_timer import Budget, ModelTimer
from tuner.verifying.verified_models import QuantizedModel, choose_models
from tuner.verifying.verifier import Subject, Verifier

# After a rule is withdrawn, the remaining rules are built and timed again, up to this many passes.
_PASSES = 3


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

    def planned(tested: Table) -> _Plan:
        supported = supported_types(tree)
        models = choose_models(tested, stored.space, request.models, request.types, supported, card.memory_bytes)
        return _Plan(request, series, tested, models)

    plan = _resumed(stored, series, lambda earlier: planned(decider.table(earlier))) or planned(table)
    with sole_use(card.address, listener.say) as monitor:
        budget = Budget(request.budget_s, are_models_named=bool(request.models or request.types))
        timer = ModelTimer(store, run, monitor, listener, budget)
        timed: list[ModelSetup] = []
        for passes in range(_PASSES + 1):
            todo = plan.unsettled(stored)
            new = [(each, setup) for each, setup in todo if setup not in timed]
            if not new or passes == _PASSES or not budget.allows_model():
                break
            timed += [setup for _, setup in new]
            patched_in = plan.table
            if request.is_complete:
                patched_in = for_models(plan.table, [*plan.models, *_draft_of(request, tree)])
            subject = Subject(
                card=card, tree=tree, stored_run=stored, table=patched_in, is_complete=request.is_complete
            )
            timer.time_models(Verifier(subject, plan.models, request.serving, listener), new, plan.runs(stored))
            stored = store.stored_run(run)
            table = decider.table(stored)
            plan = replace(plan, table=table)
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


@dataclass(frozen=True)
class _Plan:
    """The models to time, and the table to time them under."""

    request: Request
    series: int
    table: Table
    models: Sequence[QuantizedModel]

    def runs(self, stored: StoredRun) -> list[ModelRun]:
        """Return the stored runs that were made under this table."""
        return current_runs(_runs_in(stored, self.series), self.table.changed)

    def unsettled(self, stored: StoredRun) -> list[tuple[QuantizedModel, ModelSetup]]:
        runs = self.runs(stored)
        setups = [(each, _setup(each, self.table, self.series, self.request)) for each in self.models]
        return [(each, setup) for each, setup in setups if setup.rules and not _is_settled(setup, runs)]


def _runs_in(stored: StoredRun, series: int) -> list[ModelRun]:
    return [each for each in latest_series(stored.verifications) if each.setup.series == series]


def _resumed(stored: StoredRun, series: int, plan_for: Callable[[StoredRun], _Plan]) -> _Plan | None:
    """If an earlier call left slowdowns of the asked models unconfirmed, return the plan from before they were seen."""
    runs = _runs_in(stored, series)
    doubtful = [each.setup for each in runs if unconfirmed_slowdowns(each, runs, Policy())]
    if not doubtful:
        return None
    plan = plan_for(replace(stored, verifications=tuple(each for each in runs if each.setup not in doubtful)))
    unsettled = [setup for _, setup in plan.unsettled(stored)]
    return plan if all(setup in unsettled for setup in doubtful) else None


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
