"""Run a job into a store, from where an earlier call left it."""

import hashlib
import json
import math
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import optuna

from db.store import Store
from kernels.bench import Bench, Job
from search_spaces.errors import GatetuneError
from search_spaces.formats import to_data
from search_spaces.table import Table
from search_spaces.weight_types import in_ggml_order
from search_spaces.work import SHIPPED, Arm
from tuner.deciding.decide import decide
from tuner.dispatch import first_to_run
from tuner.evidence import Evidence, from_recording
from tuner.measure import Meter
from tuner.progress import Listener
from tuner.search import Search, SearchOptions

# The share of a budget that goes to trials. The finals and the fresh rounds take the rest.
_TRIAL_SHARE = 0.6
_POLL_S = 0.5


def run_job(
    job: Job,
    bench: Bench,
    store: Store,
    options: SearchOptions,
    *,
    budget_s: float | None = None,
    fresh: bool = False,
    listener: Listener | None = None,
    sleep: Callable[[float], None] = time.sleep,
) -> Table:
    listener = listener or Listener()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    end = time.monotonic() + (math.inf if budget_s is None else budget_s)
    key = _run_key(job, options)
    with store.lock(key):
        run = None if fresh else store.find_run(key)
        if run is None:
            run = store.start_run(key, job.subject, job.space, bench.conditions() | {"effort": options.effort.name})
            if fresh:
                listener.say(f"Starting run {run}; to resume it, leave out --fresh")
        else:
            listener.say(f"Resuming run {run}; --fresh starts a new one")
        writer = store.writer(run)
        writer.add_workload(job.workload)
    evidence = from_recording(store.recording(run))

    rng = random.Random(f"{options.seed} {writer.rounds}")
    searches = {
        name: Search(
            job,
            Meter(bench, evidence[name], partial(store.recording, run, name), writer, rng, job.cool_downs_s, sleep),
            options,
            has_budget=budget_s is not None,
        )
        for name in in_ggml_order(use.case.type for use in job.workload)
    }
    # A type takes about as long as its trials times its cases.
    sizes = {name: search.steps * len(evidence[name].cases) for name, search in searches.items()}
    # A type that another worker is still busy with goes to the back, until it ends or that worker dies.
    waiting, put_off = deque(searches), 0
    listener.advance("Tuning", 0, sum(sizes.values()))
    while waiting:
        name, now, left = waiting[0], time.monotonic(), sum(sizes[each] for each in waiting)

        def step(steps: float, left: int = left, cases: int = len(evidence[name].cases)) -> None:
            listener.advance("Tuning", sum(sizes.values()) - left + steps * cases, sum(sizes.values()))

        study = f"{job.subject.device}/{'+'.join(searches[name].arms.routes)}/{name}/run-{run}"
        if searches[name].run(store, study, now + (end - now) * _TRIAL_SHARE * sizes[name] / left, step):
            _confirm_dispatch(job, evidence[waiting.popleft()])
        else:
            waiting.rotate(-1)
            put_off += 1
            if put_off >= len(waiting):
                time.sleep(_POLL_S)

    unmeasured = [name for name in searches if not evidence[name].is_usable]
    # A run that measured nothing stays unfinished, so that it takes no earlier run's place.
    if len(unmeasured) == len(searches):
        raise _not_measured(evidence[unmeasured[0]], "nothing")
    with store.lock(key):
        table = decide(store.recording(run), policy=options.policy)
        store.save_table(run, table)
    if unmeasured:
        others = f"the other types are in `gatetune report`, but nothing of {', '.join(unmeasured)}"
        raise _not_measured(evidence[unmeasured[0]], others)
    return table


def _not_measured(evidence: Evidence, what: str) -> GatetuneError:
    """Arms are timed against shipped, so a type ends where shipped does not run or is wrong."""
    checks = ((case, evidence.checks.get((case, SHIPPED))) for case in evidence.cases)
    cause, remedy = "could not be timed", "run `gatetune doctor`, then the same command again"
    for case, check in checks:
        if check and check.status != "ok":
            did = {"wrong": "failed its numerical check", "ineligible": "cannot run"}.get(check.status, check.status)
            cause = f"{did} on {case}" + f" ({check.detail})" * bool(check.detail)
            remedy = (
                "correct the kernels or their reference, or leave the type out" if check.status == "wrong" else remedy
            )
            break
    return GatetuneError(f"{what} was tuned, since shipped {cause}; {remedy}")


def _run_key(job: Job, options: SearchOptions) -> str:
    """Equal for calls that may share a run. Types, seed and budget are not part of it."""
    space = replace(job.space, shipped=())
    identity = [to_data(job.subject), to_data(space), job.models, options.effort.name]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


def _confirm_dispatch(job: Job, evidence: Evidence) -> None:
    """With no overrides each case must launch what the source's own gate values say, or no rule can be trusted."""
    for case, each in evidence.cases.items():
        arms = [Arm(route) for route in job.space.admitted(job.space.shipped_values(case), case)]
        expected = first_to_run(arms, each.checks.get)
        if expected and each.checks[expected].path != each.checks[SHIPPED].path:
            remedy = (
                "use a release in docs/llama-cpp.md" if job.subject.kernels == "llama.cpp" else "check their routes"
            )
            raise GatetuneError(
                f"shipped launches {each.shipped_path} for {case}, where its gates say {each.checks[expected].path}; "
                f"these kernels dispatch in a way that gatetune does not know, so {remedy}"
            )
