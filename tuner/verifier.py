"""Build llama.cpp with and without a table, confirm what each build launches and computes, and time them."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from kernels import cache
from kernels.devices import Device
from kernels.llama import builds, cuda_job, synthetic
from kernels.llama.cuda_bench import CudaSetup
from kernels.llama.ggml import dequantizer
from kernels.llama.patch import confirm_states, patched_files
from kernels.llama.programs import Programs
from kernels.llama.source import Tree
from kernels.llama.toolkit import Cublas
from kernels.llama.workshop import BASE
from kernels.other_programs import Lookout
from kernels.whole_model.targets import selecting
from kernels.worker import Worker
from search_spaces.errors import GatetuneError
from search_spaces.models import Dimensions, Model, catalogue, uses_of
from search_spaces.results import Check, Recording
from search_spaces.table import Table
from search_spaces.verification import TURNS, ModelCell, ModelRun, ModelSetup, Test
from search_spaces.weight_types import in_ggml_order
from search_spaces.work import ROUTER_TYPE, SHIPPED, Arm, Case
from tuner import launch_check
from tuner.launch_check import Expectation
from tuner.progress import Listener

# Routes round differently, by up to 0.01 for each matmul, and a few layers add that up.
LOGITS_TOLERANCE = 0.05
_TIMEOUT_S = 120


@dataclass(frozen=True)
class QuantizedModel:
    """One model in one quant."""

    model: Model
    quant: str
    types: tuple[str, ...]
    dimensions: Dimensions | None

    def cases(self, batches: Sequence[int]) -> list[Case]:
        """Above 8 no gate reaches experts or routers."""
        uses = (use for name in (*self.types, ROUTER_TYPE) for use in uses_of(self.model, name, batches))
        return [use.case for use in uses if use.case.batch <= 8 or not use.case.experts]


class Verifier:
    """The two builds for one state of the table."""

    def __init__(
        self,
        card: Device,
        tree: Tree,
        recording: Recording,
        table: Table,
        models: Sequence[QuantizedModel],
        flash_attention: bool,
        listener: Listener,
    ) -> None:
        self._card, self._tree, self._recording, self._table, self._listener = card, tree, recording, table, listener
        self._types = in_ggml_order(name for quantized in models for name in quantized.types)
        building = partial(listener.advance, "Building")
        shipped = builds.shipped_build(tree, card.arch, self._types, flash_attention, building, listener.say)
        patched = builds.patched_build(tree, card.arch, shipped, patched_files(tree, [table]), building, listener.say)
        confirm_states(table, patched.manifest.gates)
        self._cublas = Cublas.find()
        environment = selecting(card) | {"LD_LIBRARY_PATH": self._cublas.library_path()}
        self._programs = {
            name: Programs(build.folder, environment, flash_attention)
            for name, build in (("shipped", shipped), ("patched", patched))
        }

    def run(self, todo: Sequence[tuple[QuantizedModel, ModelSetup]], lookout: Lookout) -> Iterator[ModelRun]:
        every_batch = (*cuda_job.BATCHES, *cuda_job.FEW_BATCHES)
        cases = {case for quantized, _ in todo for case in quantized.cases(every_batch)}
        expected = self._confirm_launches(
            cases | {case for name in self._types for case in cuda_job.ragged_cases(name)}
        )
        for index, (quantized, setup) in enumerate(todo):
            own = {case: expected[case] for case in quantized.cases(every_batch)}
            batches = sorted({*cuda_job.BATCHES, *(case.batch for case in own if own[case].gates)})
            self._listener.say(f"Verifying {quantized.model.name} {quantized.quant}")
            logits_error, experts = self._compare_logits(quantized, batches)
            tests: dict[Test, list[int]] = {"prompt": batches, "lm_head": batches, "generation": [1]}
            records: dict[tuple[Test, int], list[dict[str, Any]]] = {}
            with self._file(quantized.model, quantized.dimensions, quantized.quant) as path:
                for step, (test, turn) in enumerate((test, turn) for test in tests for turn in TURNS):
                    for batch, record in zip(
                        tests[test], self._programs[turn].bench(path, test, tests[test]), strict=True
                    ):
                        records.setdefault((test, batch), []).append(self._labelled(record, turn))
                    lookout.count()
                    self._listener.advance("Verifying", index + (step + 1) / (len(tests) * len(TURNS)), len(todo))
            yield ModelRun(
                setup=setup,
                date=datetime.now(UTC).date().isoformat(),
                cells=tuple(
                    ModelCell(test=test, batch=batch, gates=_gates_at(own, test, batch), records=(a1, b1, b2, a2))
                    for (test, batch), (a1, b1, b2, a2) in records.items()
                ),
                launches_confirmed=len(own),
                logits_error=logits_error,
                experts_reached=experts,
            )

    def _labelled(self, record: dict[str, Any], turn: str) -> dict[str, Any]:
        """llama.cpp's comparison script tells builds apart by their commit alone."""
        if "CUDA" not in record["backends"] or not record["gpu_info"]:
            raise GatetuneError(f"llama-bench ran on the CPU, not on {self._card.name}; run `gatetune doctor`")
        return record | {"build_commit": turn}

    def _confirm_launches(self, cases: set[Case]) -> dict[Case, Expectation]:
        ordered = sorted(cases, key=lambda case: (case.type, case))
        setup = partial(
            CudaSetup, device=self._card, space=self._recording.space, cases=tuple(ordered), weights_bytes=0
        )
        known = dict(self._recording.checks)
        with ExitStack() as stack:
            instrumented: list[Worker] = []

            def check_of(case: Case, arm: Arm) -> Check:
                """The tune's own check where it made one; else the instrumented build is asked now."""
                if (case, arm) not in known:
                    if not instrumented:
                        crossed = cuda_job.has_all_variants(self._recording.space)
                        building = partial(self._listener.advance, "Building")
                        arch, say = self._card.arch, self._listener.say
                        build = cuda_job.build_for(self._tree, arch, self._types, crossed, building, say)
                        instrumented.append(stack.enter_context(Worker(setup(build=build.folder), _TIMEOUT_S)))
                    known[case, arm] = instrumented[0].check(arm, case)
                return known[case, arm]

            expected = launch_check.expectations(self._table, self._recording.space, ordered, check_of)
        checks = []
        for programs in self._programs.values():
            with Worker(setup(build=programs.folder, preload=self._cublas.libraries), _TIMEOUT_S) as bench:
                checks.append({case: bench.check(SHIPPED, case) for case in ordered})
        launch_check.confirm(expected, *checks)
        return expected

    def _compare_logits(self, quantized: QuantizedModel, batches: Sequence[int]) -> tuple[float, int]:
        """On two layers of the model's shape; for a user's file, of the 8B shape in each of the file's types."""
        shape = quantized.dimensions or catalogue()["Llama-3.1-8B"]
        small = replace(shape, layers=2, vocabulary=min(shape.vocabulary, 8192))
        worst, experts = 0.0, 0
        for name in quantized.types:
            with self._file(quantized.model, small, name) as path:
                (shipped, experts), (patched, _) = (each.logits(path, batches) for each in self._programs.values())
            for batch in batches:
                distances = np.linalg.norm(patched[batch] - shipped[batch], axis=1) / np.linalg.norm(
                    shipped[batch], axis=1
                )
                # Rounding can tip a router to another expert, which changes that one token entirely.
                error = float(np.median(distances) if small.experts else distances.max())
                if not (np.isfinite(distances).all() and error <= LOGITS_TOLERANCE):
                    raise GatetuneError(
                        f"the builds' logits differ by {error:.2g} for {name} at batch {batch}, over "
                        f"{LOGITS_TOLERANCE}, or are not finite; do not use this patch"
                    )
                worst = max(worst, error)
        return float(f"{worst:.2g}"), experts

    @contextmanager
    def _file(self, model: Model, dimensions: Dimensions | None, weight_type: str) -> Iterator[Path]:
        if dimensions is None and model.path:
            yield model.path
            return
        assert dimensions is not None
        # One folder for each device, which only its lock's holder uses, so that what a killed run left is cleared.
        folder = cache.group_folder("models") / f"verify-{quote(self._card.identity, safe='')}"
        try:
            path = folder / f"{model.name if model.dimensions else 'synthetic'}-{weight_type}.gguf"
            dequantize = dequantizer(weight_type, self._programs["shipped"].folder / BASE)
            with cache.writing():
                cache.emptied(folder)
                synthetic.write_model(path, dimensions, weight_type, dequantize)
            yield path
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _gates_at(expected: dict[Case, Expectation], test: Test, batch: int) -> tuple[tuple[str, str], ...]:
    """A prompt runs lm_head only once, at its end."""
    cases = [case for case in expected if case.batch == batch and (test != "prompt" or case.op != "lm_head")]
    return tuple(sorted({(case.type, gate) for case in cases for gate in expected[case].gates}))
