"""Build llama.cpp with and without a table, confirm what each build launches and computes, and time them."""

import random
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kernels.devices.discovery import Device
from kernels.devices.other_programs import GpuProcessMonitor
from kernels.llama import synthetic
from kernels.llama.building.build_directory import BASE
from kernels.llama.building.model_builds import ModelBuilds
from kernels.llama.building.programs import LogitsTest, Programs
from kernels.llama.building.toolkit import Cublas
from kernels.llama.cuda import job as cuda_job
from kernels.llama.cuda.bench import CudaSetup, needs_mmq
from kernels.llama.cuda.ggml import dequantizer
from kernels.llama.ops.known import odd_shape_cases
from kernels.llama.sites.lookup import supported_types
from kernels.llama.sites.patch import confirm_states, patched_files
from kernels.llama.source import Tree
from kernels.system import cache
from kernels.whole_model.targets import selecting
from kernels.worker import Worker
from search_spaces.attention import FLASH_ATTENTION_OPS
from search_spaces.catalog.cuda_gates import CUTOFFS
from search_spaces.errors import GatetuneError
from search_spaces.models.dimensions import Dimensions
from search_spaces.models.scenarios import Scenario, Speculation
from search_spaces.records.results import Check, StoredRun
from search_spaces.records.table import Table
from search_spaces.records.verification import MIRRORED_TURNS, TURNS, BuildName, ModelRun, ModelSetup, ModelTest
from search_spaces.weight_types import MIXES, in_ggml_order, mmq_rounds_to_4_bits
from search_spaces.work import DEFAULT, ROUTER_TYPE, Case, Variant
from tuner.progress import Listener
from tuner.verifying import launch_check
from tuner.verifying.launch_check import Expectation
from tuner.verifying.logits_check import compare_logits
from tuner.verifying.model_tests import Serving, cases_in, is_quick, scenarios_for
from tuner.verifying.needed_kernels import needed_for
from tuner.verifying.verified_models import QuantizedModel

_TIMEOUT_S = 120
# A synthetic model's logits are compared, and its drafts made, with this many of its layers or one period of them.
_FEW_LAYERS = 2


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is verified: a table, the card's run that it rests on, and the source to build."""

    card: Device
    tree: Tree
    stored_run: StoredRun
    table: Table
    # Whether the builds are to be complete, and not cut down to the kernels that the tests need.
    is_complete: bool = False


class Verifier:
    """Holds a default build of llama.cpp and one patched with the table's rules, and checks and times both."""

    def __init__(
        self, subject: Subject, models: Sequence[QuantizedModel], serving: Serving, listener: Listener
    ) -> None:
        card, tree, table, space = subject.card, subject.tree, subject.table, subject.stored_run.space
        self._card, self._tree, self._stored_run, self._table, self._listener = (
            card,
            tree,
            subject.stored_run,
            table,
            listener,
        )
        self._serving, self._is_complete = serving, subject.is_complete
        self._draft = QuantizedModel.of_file(serving.draft, supported_types(tree)) if serving.draft else None
        can_speculate = "--spec-synth-len" in tree.read("common/arg.cpp")
        self._scenarios = {
            str(each): scenarios_for(each, serving, table, space, can_speculate=can_speculate) for each in models
        }
        scenarios = {scenario for own in self._scenarios.values() for scenario in own}
        needed = needed_for([*models, *filter(None, [self._draft])], scenarios, card.arch, serving.flash_attention)
        advance = partial(listener.advance, "Building")
        pair = ModelBuilds(
            tree=tree, arch=card.arch, needed=None if subject.is_complete else needed, advance=advance, say=listener.say
        )
        default, patched = pair.both(patched_files(tree, [table]))
        confirm_states(table, patched.manifest.gates)
        self._cublas = Cublas.find()
        environment = selecting(card) | {"LD_LIBRARY_PATH": self._cublas.library_path()}
        self._programs: dict[BuildName, Programs] = {
            "shipped": Programs(default.folder, environment, serving.flash_attention),
            "patched": Programs(patched.folder, environment, serving.flash_attention),
        }
        self._expected: dict[Case, Expectation] = {}

    def confirm_launches(self, models: Sequence[QuantizedModel]) -> None:
        """Check what both builds launch on the models' cases and on odd shapes. Call this before `check`."""
        cases = {
            case
            for each in models
            for scenario in self._scenarios[str(each)]
            for case in self._cases_of(each, scenario)
        }
        odd = [case for name in {case.type for case in cases} for case in odd_shape_cases(name)]
        cases |= {case for case in odd if not (needs_mmq(case) and cuda_job.types_without_mmq(self._tree, [case.type]))}
        self._expected = self._confirm_launches(sorted(cases, key=lambda case: (case.type, case)))

    def check(self, quantized: QuantizedModel, setup: ModelSetup) -> ModelRun:
        """Compare the builds' logits, and return the model's run with its tests still to be timed."""
        cases = {scenario: self._cases_of(quantized, scenario) for scenario in self._scenarios[str(quantized)]}
        tests = []
        for scenario, own in cases.items():
            reached = {repr(each): each for case in own for each in self._expected[case].reached}
            # Complete builds are next timed as servers, so here a few quick controls are enough.
            if reached or not self._is_complete or is_quick(scenario):
                tests.append(ModelTest.untimed(scenario, tuple(reached.values())))
        logits_error, experts = self._compare_logits(quantized, [test.scenario for test in tests])
        return ModelRun(
            setup=setup,
            date=datetime.now(UTC).date().isoformat(),
            cells=tuple(tests),
            launches_confirmed=len({case for own in cases.values() for case in own}),
            logits_error=logits_error,
            experts_reached=experts,
        )

    def time(
        self,
        paths: tuple[Path, Path | None],
        run: ModelRun,
        model_tests: Sequence[ModelTest],
        monitor: GpuProcessMonitor,
    ) -> ModelRun:
        """Return the run with one more block of turns in the given tests and in the controls.

        A test's speed depends on the tests that ran before it. So the controls go first, where only unchanged
        launches precede them, and each pair of turns runs the tests in a new order.
        """
        rng = random.Random(f"{run.setup} {sum(len(test.turns) for test in run.cells)}")
        turns = rng.choice([TURNS, MIRRORED_TURNS])
        controls = [test.scenario for test in run.cells if not test.gates]
        changed = [test.scenario for test in model_tests if test.gates]
        records: dict[Scenario, list[dict[str, Any]]] = {scenario: [] for scenario in controls + changed}
        for index, turn in enumerate(turns):
            if index % 2 == 0:
                order = rng.sample(controls, len(controls)) + rng.sample(changed, len(changed))
            for scenario, record in zip(order, self._programs[turn].time(*paths, order), strict=True):
                records[scenario].append(self._labelled(record, turn))
            monitor.count()
        timed = (
            replace(test, records=(*test.records, *records[test.scenario]), turns=(*test.turns, *turns))
            if test.scenario in records
            else test
            for test in run.cells
        )
        return replace(run, cells=tuple(timed))

    @contextmanager
    def model_files(self, quantized: QuantizedModel, run: ModelRun) -> Iterator[tuple[Path, Path | None]]:
        """Yield the model's file, and that of its draft model if a test needs one."""
        with self._folder() as folder:
            path, shape = self._file(quantized, quantized.dimensions, folder), quantized.dimensions
            draft = self._draft.model.path if self._draft else None
            if shape and not draft and any(isinstance(test.scenario, Speculation) for test in run.cells):
                draft = self._file(quantized, replace(shape, layers=max(_FEW_LAYERS, shape.period)), folder / "draft")
            yield path, draft

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        """Yield a folder for synthetic models. It belongs to whoever has locked the device, so it is safe to clear."""
        folder = cache.group_folder("models") / f"verify-{quote(self._card.identity, safe='')}"
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _file(self, quantized: QuantizedModel, dimensions: Dimensions | None, folder: Path) -> Path:
        """Return the user's file, or write a synthetic model of these dimensions."""
        if dimensions is None:
            assert quantized.model.path is not None
            return quantized.model.path
        path = folder / f"{quantized.model.name}-{quantized.quant}.gguf"
        dequantize = dequantizer(MIXES.get(quantized.quant, quantized.quant), self._programs["shipped"].folder / BASE)
        with cache.writing():
            cache.emptied(folder)
            synthetic.write_model(path, dimensions, quantized.quant, dequantize)
        return path

    def _cases_of(self, quantized: QuantizedModel, scenario: Scenario) -> list[Case]:
        """Return the test's cases that a rule could apply to."""
        ruled = {(rule.type, rule.gate) for rule in self._table.changed}
        space = self._stored_run.space
        return [
            case
            for case in cases_in(quantized, self._draft, scenario)
            if any(name == case.type and space.reaches(space.by_name[gate], case.op) for name, gate in ruled)
            and (case.op not in FLASH_ATTENTION_OPS or self._serving.flash_attention)
            and not (needs_mmq(case) and cuda_job.types_without_mmq(self._tree, [case.type]))
        ]

    def _labelled(self, record: dict[str, Any], turn: str) -> dict[str, Any]:
        """Put the build's name in place of its commit, by which llama.cpp's comparison script tells builds apart."""
        if "program" not in record and ("CUDA" not in record["backends"] or not record["gpu_info"]):
            raise GatetuneError(f"llama-bench ran on the CPU, not on {self._card.name}; run `gatetune doctor`")
        return record | {"build_commit": turn}

    def _confirm_launches(self, cases: Sequence[Case]) -> dict[Case, Expectation]:
        space, no_mmq = self._stored_run.space, cuda_job.types_without_mmq(self._tree, {case.type for case in cases})
        setup = partial(
            CudaSetup, device=self._card, space=space, cases=tuple(cases), vector_only=no_mmq, weights_bytes=0
        )
        known = dict(self._stored_run.checks)
        with ExitStack() as stack:
            instrumented: list[Worker] = []

            def check_of(case: Case, variant: Variant) -> Check:
                """Return the check that the tune stored, or else run it now on the instrumented build."""
                if (case, variant) not in known:
                    if not instrumented:
                        crossed = cuda_job.has_all_variants(self._stored_run.space)
                        building = partial(self._listener.advance, "Building")
                        arch, say = self._card.arch, self._listener.say
                        types = [name for name in in_ggml_order(each.type for each in cases) if name != ROUTER_TYPE]
                        build = cuda_job.build_for(self._tree, arch, types or ["Q4_0"], crossed, cases, building, say)
                        instrumented.append(stack.enter_context(Worker(setup(build=build.folder), _TIMEOUT_S)))
                    known[case, variant] = instrumented[0].check(variant, case)
                return known[case, variant]

            expected = launch_check.expectations(self._table, self._stored_run.space, cases, check_of, known)
        checks = []
        for programs in self._programs.values():
            with Worker(setup(build=programs.folder, preload=self._cublas.libraries), _TIMEOUT_S) as bench:
                checks.append({case: bench.check(DEFAULT, case) for case in cases})
        launch_check.confirm(expected, *checks)
        return expected

    def _compare_logits(self, quantized: QuantizedModel, scenarios: Sequence[Scenario]) -> tuple[float, int]:
        """Return the builds' distance and the experts chosen, on the user's file or on a few synthetic layers."""
        shape, tests = quantized.dimensions, list(dict.fromkeys(map(LogitsTest.of, scenarios)))
        small = shape and replace(shape, layers=max(_FEW_LAYERS, shape.period), vocabulary=min(shape.vocabulary, 8192))
        # Two copies of a user's model may not fit on the card, so there the builds take turns.
        with self._folder() as folder, ThreadPoolExecutor(2 if small else 1) as pool:
            path = self._file(quantized, small, folder)
            (default, experts), (patched, _) = pool.map(lambda each: each.logits(path, tests), self._programs.values())
        moved = (rule.type for rule in quantized.rules_in(self._table) if rule.gate in CUTOFFS)
        is_coarse = any(mmq_rounds_to_4_bits(str(name), self._table.arch) for name in moved)
        distance = compare_logits(
            str(quantized), default, patched, has_experts=experts > 0, has_4_bit_activations=is_coarse
        )
        return distance, experts
