"""The bench's graphs and float64 references, against ggml's CPU backend."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import ClassVar
from unittest import mock

import pytest

from kernels.llama.building.build_directory import BASE, BuildDirectory
from kernels.llama.cuda.ggml import F32, Ggml
from kernels.llama.ops import known
from kernels.llama.ops.graphs import CaseGraph
from kernels.llama.ops.known import odd_shape_cases, op_for
from kernels.llama.ops.op import Op
from kernels.llama.ops.operands import Needs, Operands
from kernels.llama.sites.lookup import supported_types
from kernels.llama.source import PINNED, release_tree
from kernels.reference import Expected
from kernels.system.folders import cache_folder
from search_spaces.attention import at_step, attention_case, delta_net_case
from search_spaces.errors import GatetuneError
from search_spaces.work import Case

pytestmark = pytest.mark.matrix


class SumOverDepth(Op):
    """A new op, with a dimension and a function of ggml that no other op has."""

    names, dimensions = ("sum",), ("depth",)
    ggml_functions: ClassVar = {"sum": "ppp"}

    @staticmethod
    def odd_shapes(weight_type):
        return (Case("sum", weight_type, 0, 0, 1).with_dimensions(depth=40_001),)

    def needs(self):
        return Needs(output_values=1, input_values=self.case.dimension("depth"))

    def build(self, graph, repeat):
        return graph.ggml.sum(graph.context, graph.input(F32, 0, self.case.dimension("depth"), 1, 1))

    def error(self, graph, output):
        return Expected(graph.operands.values[: self.case.dimension("depth")].sum(dtype=float)).error(output)

    def tolerance(self, arch, family):
        return 1e-4


def faults(folder, groups, computes, ops=known.OPS):
    """Return what is wrong with each case of each group. The cases of a group share their operands."""
    ggml, found = Ggml(folder / BASE, folder / "libggml-cpu.so", 0), []
    with mock.patch.object(known, "OPS", ops):
        for cases in groups:
            operands = Operands(ggml, {case: op_for(case).needs() for case in cases}, 32 << 20, 0)
            for case in cases:
                graph = CaseGraph(ggml, operands, op_for(case), 2)
                graph.poison()
                if computes:
                    ggml.backend_graph_compute(ggml.backend, graph.handle)
                error, fault = graph.verdict("sm_90", "")
                found.append(fault or ("over 0.02" if error > 0.02 else ""))
    return found


def attention_cases():
    shapes = (
        attention_case(head_size=size, heads=heads, kv_heads=2) for size, heads in ((64, 16), (128, 8), (256, 12))
    )
    cases = [at_step(shape, *step) for shape in shapes for step in ((1, 0, "F16"), (3, 2048, "Q8_0"))]
    cases += [at_step(attention_case(head_size=64, heads=8, kv_heads=2), 1024, depth, "F16") for depth in (0, 1024)]
    cases.append(delta_net_case(head_size=128, heads=48, key_heads=16)._replace(batch=256))
    return [*cases, *odd_shape_cases("F32", cases)]


@pytest.fixture(scope="module")
def on_cpu():
    directory = BuildDirectory(cache_folder("work", "test-cpu"), lambda done, total: None)
    directory.lay_out(release_tree(PINNED, print), ["ggml"], {})
    directory.configure({f"CMAKE_{language}_FLAGS_RELEASE": "-O1" for language in ("C", "CXX")})
    directory.make("ggml-cpu")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(faults, directory.output, *arguments).result()


def test_a_router_has_inputs_for_every_token_of_a_long_prompt(on_cpu):
    assert on_cpu([[Case("topk", "F32", 0, 0, 2048, 512, 10)]], True) == [""]


def test_every_op_of_every_type_matches_its_reference(on_cpu):
    types = supported_types(release_tree(PINNED, print))
    small = [[case for case in odd_shape_cases(name) if case.batch <= 8][-7:] for name in types]
    assert set(on_cpu([*small, odd_shape_cases("Q4_K"), attention_cases()], True)) == {""}


def test_an_output_that_was_never_written_fails(on_cpu):
    assert all(on_cpu([odd_shape_cases("Q4_K"), attention_cases()], False))


def test_one_class_is_enough_to_run_and_check_a_new_op(on_cpu):
    assert on_cpu([SumOverDepth.odd_shapes("F32")], True, [SumOverDepth]) == [""]
    assert on_cpu([SumOverDepth.odd_shapes("F32")], False, [SumOverDepth]) == ["its output is unwritten or not finite"]


@pytest.mark.parametrize("case", [Case("sum", "F32", 0, 0, 1), Case("glu", "Q4_K", 8, 256, 1).with_dimensions(depth=1)])
def test_a_case_of_an_unknown_op_or_with_an_unknown_dimension_is_refused(case):
    with pytest.raises(GatetuneError, match=f"has no op .* {case};"):
        op_for(case)
