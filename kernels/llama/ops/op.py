"""What the CUDA bench needs to know about an op. Each op is a subclass in a module of its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kernels.llama.cuda.ggml import Ggml
from kernels.llama.ops.operands import Needs, Operands
from kernels.reference import Bytes
from search_spaces.work import Case


@dataclass(frozen=True)
class GraphBuilder:
    """What an op builds its nodes from. The graph repeats the op `repeats` times, so that it is long enough to time."""

    ggml: Ggml
    context: int
    operands: Operands
    repeats: int
    # Whether a matrix must end where its buffer does, so that a memory checker sees any read past it.
    at_end: bool

    def input(self, kind: int, offset: int, *shape: int) -> int:
        """Return a tensor of the ggml type `kind` over the inputs at `offset`."""
        return self.operands.inputs.place(self.ggml.new_tensor_3d(self.context, kind, *shape), offset)

    def read(self, tensor: int, start: int = 0, size: int | None = None) -> Bytes:
        """Copy a node's result from the device, or `size` bytes from `start` on."""
        outputs = self.operands.outputs
        return outputs.read(self.ggml.get_data(tensor) - outputs.base + start, size or self.ggml.nbytes(tensor))


class Op(ABC):
    """An op on one case: its ggml graph, its float64 reference and its tolerance."""

    # The values of `Case.op` that the class serves, and the names in each case's `extra` dimensions.
    names: ClassVar[tuple[str, ...]]
    dimensions: ClassVar[tuple[str, ...]] = ()
    # The functions of ggml that `build` calls, without their prefix, and their signatures as `declare` takes them.
    ggml_functions: ClassVar[Mapping[str, str]]
    # For a fusion that no gate decides, part of the name of the kernel that runs only when ggml did not fuse.
    unfused_kernel = ""
    # The temporary memory that ggml keeps behind the op's output, and not in its pool.
    bytes_after_output = 0

    def __init__(self, case: Case) -> None:
        self.case = case

    @staticmethod
    def odd_shapes(weight_type: str) -> tuple[Case, ...]:
        """Return awkward cases that every variant must get right, or none if the op does not take this type."""
        return ()

    def odd_variations(self) -> tuple[Case, ...]:
        """Return awkward cases that run this case's kernels, for an op whose kernels are compiled on demand."""
        return ()

    @abstractmethod
    def needs(self) -> Needs:
        """Return how much data the op reads and writes."""

    @abstractmethod
    def build(self, graph: GraphBuilder, repeat: int) -> int:
        """Create the nodes of one repeat of the op, and return its output tensor."""

    def build_following(self, graph: GraphBuilder) -> tuple[int, ...]:
        """Create any nodes that must follow each repeat for the op to cost what it does in a model."""
        return ()

    def checked_output(self, graph: GraphBuilder, output: int) -> Bytes:
        """Copy from the device the part of the output that `error` is given."""
        return graph.read(output)

    @abstractmethod
    def error(self, graph: GraphBuilder, output: NDArray[np.float32]) -> float:
        """Return the relative distance of the last repeat's output from the reference."""

    @abstractmethod
    def tolerance(self, arch: str, family: str) -> float:
        """Return the largest error that rounding explains, in this kernel family on this architecture."""

    def traffic_bytes(self) -> float:
        """Return a rough cost of one repeat, as bytes read. It only decides how many repeats a graph has."""
        return 0
