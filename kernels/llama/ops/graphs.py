"""Build the ggml graph that runs a case, and check its output."""

import numpy as np

from kernels.llama.cuda.ggml import F32, Ggml
from kernels.llama.ops.op import GraphBuilder, Op
from kernels.llama.ops.operands import Operands, align
from kernels.reference import GUARD_BYTES, POISON, fault_of

_NODES_PER_REPEAT = 16


class CaseGraph:
    """An op, repeated. Every repeat writes to the same memory, so the output that remains is the last one's."""

    def __init__(self, ggml: Ggml, operands: Operands, op: Op, repeats: int, *, at_end: bool = False) -> None:
        self._ggml, self._outputs, self._op, self.repeats = ggml, operands.outputs, op, repeats
        ggml.declare_functions(op.ggml_functions)
        if op.needs().weights_bytes:
            operands.load(op.case.type)
        context = ggml.context(2 * _NODES_PER_REPEAT * repeats)
        self._builder = GraphBuilder(ggml, context, operands, repeats, at_end)
        self.handle: int = ggml.new_graph_custom(context, _NODES_PER_REPEAT * repeats, False)
        for repeat in range(repeats):
            first = ggml.graph_n_nodes(self.handle)
            self._output = op.build(self._builder, repeat)
            for node in (self._output, *op.build_following(self._builder)):
                ggml.build_forward_expand(self.handle, node)
            self._used_bytes = self._place_results(first)
        # ggml's router fusion reads the node after its pattern without checking that there is one.
        ggml.build_forward_expand(self.handle, ggml.reshape_2d(context, self._builder.input(F32, 0, 1, 1, 1), 1, 1))

    def close(self) -> None:
        self._ggml.free(self._builder.context)

    def poison(self) -> None:
        """Fill the results with NaN, so that a kernel that leaves any unwritten fails its check."""
        self._outputs.fill(0, self._used_bytes, POISON)

    def verdict(self, arch: str, family: str) -> tuple[float, str]:
        """Return the error of the output that is now on the device, and what is wrong with it, if anything."""
        error = self._op.error(self._builder, self._op.checked_output(self._builder, self._output).view(np.float32))
        guard = self._builder.read(self._output, self._bytes_of(self._output), GUARD_BYTES)
        return error, fault_of(error, self._op.tolerance(arch, family), guard)

    def _place_results(self, first: int) -> int:
        """Give memory to the nodes from `first` on, each followed by guard bytes, and return the bytes used."""
        offset = 0
        for index in range(first, self._ggml.graph_n_nodes(self.handle)):
            node = self._ggml.graph_node(self.handle, index)
            if self._ggml.is_view(node):
                self._ggml.backend_view_init(node)
            else:
                self._outputs.place(node, offset)
                offset += align(self._bytes_of(node)) + GUARD_BYTES
        return offset

    def _bytes_of(self, node: int) -> int:
        size, after = int(self._ggml.nbytes(node)), self._op.bytes_after_output
        return align(size) + after if after and node == self._output else size
