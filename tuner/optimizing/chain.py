"""Get the builds, time them as servers, decide what the launcher gets, and write the output folder."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from db.store import Store
from kernels.serving.build import SERVER
from reports.exports.launcher import options_json, run_script
from reports.optimization import describe_options, report_markdown
from search_spaces.records.optimization import Optimization
from tuner.optimizing import confirming
from tuner.optimizing.confirming import FEWEST_ROUNDS, Verdict
from tuner.optimizing.devices import card_to_build_for
from tuner.optimizing.gates import cuda_servers
from tuner.optimizing.measuring import Measurer, open_study
from tuner.optimizing.servers import Request, Servers, cpu_servers, given_servers
from tuner.optimizing.timing import ServerTimer, flags_of, variables_of
from tuner.optimizing.usage import usage_flags
from tuner.results.output_folder import write_folder
from tuner.tuning.exclusive_use import sole_use

_BIN = "bin"
_INELIGIBLE_SHOWN = 3


def run_chain(request: Request) -> Optimization:
    # The database is opened first, so that a bad one is refused before any build.
    with Store(request.db) as store:
        servers = _servers_for(request)
        usage, shipped = servers.demand.usage, servers.builds["shipped"]
        flags = [*usage_flags(usage, shipped), *servers.placement.flags]
        with sole_use(servers.address, request.listener.say) as monitor:
            request.listener.say(f"Tuning llama-server's options for {usage.model.name} on {servers.placement.name}")
            timer = ServerTimer(builds=servers.builds, flags=flags, slots=usage.slots or 1, monitor=monitor)
            study = open_study(store, _study_name(servers, flags, request.budget.seconds), fresh=request.fresh)
            measurer = Measurer(study, timer, request.budget, request.listener, is_patched=bool(servers.rules))
            measurer.run(servers.demand, servers.room, shipped)

    result = _result(request, servers, measurer, flags)
    files: dict[str, bytes | Path] = {
        "run.sh": os.fsencode(run_script(result)),
        "options.json": options_json(result).encode(),
        "report.md": report_markdown(result).encode(errors="replace"),
    }
    if servers.files_for:
        files |= {f"{_BIN}/{path.name}": path for path in servers.files_for(bool(result.rules))}
    write_folder(request.folder, files | ({"gates.patch": servers.patch} if result.rules else {}))
    return result


def _servers_for(request: Request) -> Servers:
    if request.llama_bench is not None:
        return given_servers(request, request.llama_bench)
    card = card_to_build_for(request.device, request.listener.say)
    return cuda_servers(request, card) if card else cpu_servers(request)


def _study_name(servers: Servers, flags: list[str], budget_s: float | None) -> str:
    """Name the study after all that its timings depend on. The budget is among that, since it sizes the scenarios."""
    models = [header.digest for header in servers.demand.headers]
    builds = [build.digest for build in servers.builds.values()]
    key = hashlib.sha256(json.dumps([flags, models, builds, budget_s and float(budget_s)]).encode()).hexdigest()
    return f"{servers.placement.name}/optimize/{key[:16]}"


def _result(request: Request, servers: Servers, measurer: Measurer, flags: list[str]) -> Optimization:
    plan, rounds = measurer.progress.plan, measurer.progress.rounds
    rounds = rounds if len(rounds) >= FEWEST_ROUNDS else []
    scenarios = [each.title for each in plan.scenarios] if plan else []
    # With no rounds the options are unconfirmed, but `verify` has already passed the patch.
    verdict = confirming.judge(rounds, scenarios) if rounds else Verdict("patched" if servers.rules else "shipped", {})
    chosen = (measurer.progress.chosen or {}) if verdict.kept == "tuned" else {}
    options = (plan.needed if plan else {}) | chosen
    return Optimization(
        usage=servers.demand.usage,
        device=servers.placement.name,
        build=servers.version,
        server=Path(_BIN, SERVER) if servers.files_for else servers.builds["shipped"].program,
        flags=(*flags, *flags_of(options)),
        env=servers.env | variables_of(options),
        options=options,
        rules=() if verdict.kept == "shipped" else servers.rules,
        speeds=confirming.speeds_of(rounds, scenarios, verdict.kept) if rounds else (),
        trials=len(measurer.tried),
        rounds=len(rounds),
        extra_memory=confirming.extra_memory(rounds, verdict.kept) if rounds else {},
        left_alone=(
            *servers.notes,
            *_unchanged_options(measurer, verdict),
            *_users_choices(request, servers, measurer),
        ),
        spent_s=request.budget.spent_s,
    )


def _unchanged_options(measurer: Measurer, verdict: Verdict) -> Iterator[str]:
    chosen, space = measurer.progress.chosen or {}, measurer.space
    if why := verdict.refused.get("patched"):
        yield f"The gates: with their patch, {why}."
    if why := verdict.refused.get("tuned"):
        yield f"The search's best options, {describe_options(chosen)}: {why}."
    if space is None or len(measurer.progress.rounds) < FEWEST_ROUNDS:
        yield "Every option: the budget ended before any could be confirmed. Give a larger --budget."
        return
    tried = {flag for each in measurer.tried for flag in each.choice}
    others = [each for each in space.options if each.flag not in chosen]
    if no_gain := [each.about for each in others if each.flag in tried]:
        yield f"Tried with no gain: {', '.join(no_gain)}."
    if untried := [each.about for each in others if each.flag not in tried]:
        yield f"Not tried, for lack of time: {', '.join(untried)}."
    ineligible = {describe_options(each.choice): each.result for each in measurer.tried if isinstance(each.result, str)}
    if ineligible:
        shown = [f"{flags} ({why})" for flags, why in ineligible.items()][:_INELIGIBLE_SHOWN]
        yield f"Ineligible: {'; '.join(shown)}."
    if not space.uses_cpu:
        yield "Threads: the whole model runs on the GPU."


def _users_choices(request: Request, servers: Servers, measurer: Measurer) -> Iterator[str]:
    usage, plan = servers.demand.usage, measurer.progress.plan
    if usage.draft and plan and not plan.can_speculate:
        yield f"The draft length: this llama-server cannot use {usage.draft.name} to draft for this model."
    per_slot, trained = (usage.context or 0) // (usage.slots or 1), servers.demand.trained_context
    if request.usage.context is None and per_slot < trained:
        yield f"The context: to spare memory a request gets {per_slot} of the model's {trained} tokens. Set --context."
    if plan and plan.footprint.device_bytes and servers.builds["shipped"].describe("--cache-ram"):
        yield "The prompt cache: it helps conversations that return, and slows new prompts. --cache-ram 0 turns it off."
    yield f"The KV type ({usage.kv_type or 'f16'}) and all else that changes the output's quality: you set these."
