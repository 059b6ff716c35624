"""The router of a mixture of experts: a softmax, the top experts of each token, and their normalized weights."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kernels.llama.cuda.ggml import F32
from kernels.llama.ops.op import GraphBuilder, Op
from kernels.llama.ops.operands import Needs
from kernels.reference import Expected
from search_spaces.work import ROUTER_OP, ROUTER_TYPE, Case

# llama.cpp clamps the sum of the weights to the smallest normal float16.
_LEAST_WEIGHT = 2.0**-14


class Router(Op):
    names = (ROUTER_OP,)
    ggml_functions: ClassVar = {
        "soft_max": "ppp",
        "argsort_top_k": "pppi",
        "get_rows": "pppp",
        "reshape_3d": "ppplll",
        "sum_rows": "ppp",
        "clamp": "pppff",
        "div": "pppp",
    }

    @staticmethod
    def odd_shapes(weight_type: str) -> tuple[Case, ...]:
        """Two of these choose every expert, and one has a number of experts that is no power of two."""
        shapes = ((1, 8, 8), (3, 32, 32), (7, 64, 6), (5, 60, 4)) if weight_type == ROUTER_TYPE else ()
        return tuple(Case(ROUTER_OP, weight_type, 0, 0, *shape) for shape in shapes)

    def needs(self) -> Needs:
        logits = self.case.batch * self.case.experts
        return Needs(output_values=logits, router_logits=logits)

    def build(self, graph: GraphBuilder, repeat: int) -> int:
        ggml, context, case = graph.ggml, graph.context, self.case
        probabilities = ggml.soft_max(context, graph.input(F32, graph.operands.logits_at, case.experts, case.batch, 1))
        self._ids = ggml.argsort_top_k(context, probabilities, case.used)
        as_rows = ggml.reshape_3d(context, probabilities, 1, case.experts, case.batch)
        weights = ggml.reshape_2d(context, ggml.get_rows(context, as_rows, self._ids), case.used, case.batch)
        total = ggml.clamp(context, ggml.sum_rows(context, weights), _LEAST_WEIGHT, float("inf"))
        return int(ggml.reshape_3d(context, ggml.div(context, weights, total), 1, case.used, case.batch))

    def error(self, graph: GraphBuilder, output: NDArray[np.float32]) -> float:
        """Tied experts may come in any order, so the ids are judged by the logits that they point to."""
        case = self.case
        ids = graph.read(self._ids).view(np.int32)[np.arange(case.batch)[:, None] * case.experts + np.arange(case.used)]
        if ids.min() < 0 or ids.max() >= case.experts or any(len(set(row)) < case.used for row in ids.tolist()):
            return 1.0
        logits = graph.operands.logits[: case.batch * case.experts].reshape(case.batch, -1).astype(np.float64)
        chosen = np.take_along_axis(logits, ids, axis=1)
        if (np.sort(chosen, axis=1) != np.sort(logits, axis=1)[:, -case.used :]).any():
            return 1.0
        return Expected(np.exp(chosen) / np.exp(chosen).sum(axis=1, keepdims=True)).error(output)

    def tolerance(self, arch: str, family: str) -> float:
        return 1e-4
