"""Choose the kernels of attention and gated delta net that a build compiles. All of them would take many minutes."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kernels.llama.source import CUDA, Tree
from search_spaces.attention import ATTENTION_OP, DELTA_NET_OP, FLASH_ATTENTION_OPS
from search_spaces.work import Case

# The columns of the MMA kernel's tiles. Each is some tokens times some of the heads that share a KV head.
_TILE_COLUMNS = (8, 16, 32, 64)
_TILE_HEADS = (1, 2, 4, 8)
_KERNEL_HEADERS = (f"{CUDA}/fattn-vec.cuh", f"{CUDA}/fattn-mma-f16.cuh")


class Kernel(NamedTuple):
    """A source file's stem, and for a file with a kernel for each head size, the one that is needed."""

    stem: str
    head_size: int = 0

    def __str__(self) -> str:
        return f"{self.stem} {self.head_size}" if self.head_size else self.stem


def heads_per_tile(case: Case) -> int:
    """Return how many heads share a tile of the MMA kernel, from Turing on and for head sizes up to 256."""
    return next((each for each in _TILE_HEADS if each >= int(case.dimension("gqa_ratio"))), _TILE_HEADS[-1])


def attention_kernels(cases: Iterable[Case]) -> list[Kernel]:
    """Return what a build needs in order to run either kernel of these ops on each of the cases."""
    kernels: set[Kernel] = set()
    for case in cases:
        if case.op == DELTA_NET_OP:
            kernels |= {Kernel("gated_delta_net"), Kernel("gated-delta-net-mma")}
        elif case.op in FLASH_ATTENTION_OPS:
            head_size, kv_type = int(case.dimension("head_size")), str(case.dimension("kv_type")).lower()
            heads = heads_per_tile(case)
            columns = next((each for each in _TILE_COLUMNS if each >= heads * case.batch), _TILE_COLUMNS[-1])
            mma = Kernel(f"fattn-mma-f16-instance-ncols1_{columns // heads}-ncols2_{heads}", head_size)
            kernels |= {Kernel("fattn"), mma}
            if case.op == ATTENTION_OP:
                kernels.add(Kernel(f"fattn-vec-instance-{kv_type}-{kv_type}", head_size))
    return sorted(kernels)


def with_kernels(files: dict[str, str], tree: Tree, kernels: Collection[Kernel]) -> dict[str, str]:
    """The files without the other head sizes of these kernels, and without the copies that cap their logits."""
    edits = {}
    for stem in {kernel.stem for kernel in kernels if kernel.head_size}:
        path = f"{CUDA}/template-instances/{stem}.cu"
        sizes = "|".join(str(kernel.head_size) for kernel in kernels if kernel.stem == stem)
        edits[path] = re.sub(
            rf"^DECL_FATTN_\w+\( *(?!(?:{sizes}),)\d+,.*\n", "", files.get(path) or tree.read(path), flags=re.MULTILINE
        )
    return without_logit_caps(files | edits, tree) if edits else files


def without_logit_caps(files: dict[str, str], tree: Tree) -> dict[str, str]:
    """The files without each kernel's second copy, which caps its logits. No model of the catalogue runs those."""
    texts = {path: files.get(path) or tree.read(path) for path in _KERNEL_HEADERS}
    return files | {path: text.replace("_softcap = true;", "_softcap = false;") for path, text in texts.items()}
