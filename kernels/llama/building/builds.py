"""The builds of llama.cpp that gatetune caches. An entry holds only libraries and programs, and can be moved."""

import hashlib
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernels.llama.building.attention_kernels import attention_kernels, with_kernels
from kernels.llama.building.build_directory import BuildDirectory, cuda_options
from kernels.llama.building.toolkit import NATIVE, REMEDIES, need_cuda_file, need_program, nvcc_version
from kernels.llama.building.trimming import tile_widths
from kernels.llama.sites import defaults, overrides
from kernels.llama.sites.editor import Instrumentation, KernelCopy
from kernels.llama.sites.instrument import instrumented
from kernels.llama.source import CUDA, Tree
from kernels.system import cache, folders
from kernels.system.cache import Say, silent
from search_spaces.errors import GatetuneError
from search_spaces.formats import from_data, to_data
from search_spaces.space import Setting
from search_spaces.work import Case

Advance = Callable[[int, int], None]
_Make = Callable[[BuildDirectory], tuple[Setting, ...]]

DRIVER = "gatetune[^/]*"
_MANIFEST = "manifest.json"
# The sources that the timed ops need: matmuls, the ops that fuse with them, and the router's.
BENCH_SOURCES = f"{DRIVER}|ggml-cuda|mmvq|mmq|mmq-few|mmid|mmvf|mmf|quantize|convert|unary|binbcast|fwht"
BENCH_SOURCES += "|softmax|argsort|getrows|sumrows|clamp|topk-moe"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    # An entry can be reused if its key is equal and it holds at least the wanted types, kernel copies and parts.
    key: str
    types: tuple[str, ...]
    variants: tuple[KernelCopy, ...] = ()
    # The names of any other kernels that are compiled only on demand.
    parts: tuple[str, ...] = ()
    nvcc: str
    gates: tuple[Setting, ...]


@dataclass(frozen=True)
class Build:
    folder: Path
    manifest: Manifest


def kernel_digest(tree: Tree) -> str:
    """Hash the CUDA backend's source, which tells one set of kernels from another."""
    return tree.digest(CUDA)


def bench_build(
    tree: Tree, arch: str, types: Sequence[str], copies: Sequence[KernelCopy], cases: Sequence[Case], advance: Advance,
    say: Say = silent,
) -> Build:  # fmt: skip
    """Build the instrumented backend for the cases, or find it in the cache."""
    widths, kernels = tile_widths(cases, arch), attention_kernels(cases)
    sample = instrumented(tree, Instrumentation(types=["Q4_0"], copies=[KernelCopy(1, 1, False)], defaults=()))
    key = build_key("bench", arch, tree.digest("ggml"), sample, BENCH_SOURCES)

    def make(directory: BuildDirectory) -> tuple[Setting, ...]:
        gates = defaults.read_gates(tree, arch)
        files = instrumented(tree, Instrumentation(types=types, copies=copies, tile_widths=widths, defaults=gates))
        sources = "|".join([BENCH_SOURCES, mmq_instances(types), *dict.fromkeys(kernel.stem for kernel in kernels)])
        options = cuda_options(tree, arch, sources)
        directory.lay_out(tree, ["ggml"], with_kernels(files, tree, kernels))
        directory.configure(options | {"GGML_CPU": "OFF"})
        directory.make("ggml-cuda")
        directory.close_backend()
        return gates

    return cached(key, arch, types, copies, make, advance, say, [*tile_parts(widths), *map(str, kernels)])


def tile_parts(widths: Iterable[int]) -> list[str]:
    return [f"MMQ tile {width}" for width in widths]


def mmq_instances(types: Sequence[str]) -> str:
    return "|".join(f"mmq-instance-{name.lower()}" for name in types)


def build_key(kind: str, arch: str, *inputs: object) -> str:
    ours = [path.read_text() for path in sorted(NATIVE.iterdir()) if path.is_file()]
    flags = [os.environ.get(name) for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CUDAFLAGS")]
    return f"{kind}-{arch}-{short_hash([platform.machine(), ours, overrides.overrides_header(), flags, inputs])}"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def entry_name(key: str, types: Sequence[str], copies: Sequence[KernelCopy] = (), parts: Sequence[str] = ()) -> str:
    """Return the name of a new entry, which its build directory has too."""
    return f"{key}-{short_hash([types, copies, parts])}"


def cached(
    key: str, arch: str, types: Sequence[str], copies: Sequence[KernelCopy], make: _Make, advance: Advance, say: Say,
    parts: Sequence[str] = (),
) -> Build:  # fmt: skip
    """Find an entry with this key that holds the types, copies and parts, or build one with `make`."""
    if platform.system() != "Linux":
        raise GatetuneError("building llama.cpp's CUDA kernels needs Linux; on Windows, run gatetune under WSL")
    folder = cache.group_folder("builds") / entry_name(key, types, copies, parts)

    def serving() -> Build | None:
        for build in cached_builds(key):
            if {*types, *copies, *parts} <= {*build.manifest.types, *build.manifest.variants, *build.manifest.parts}:
                # A kill may have come after the entry was stored and before its build directory was removed.
                shutil.rmtree(folder.parents[1] / "work" / build.folder.name, ignore_errors=True)
                return build
        return None

    if build := serving():
        return build
    with cache.making(key, say):
        if build := serving():
            return build
        for damaged in [path for path in sorted(folder.parent.glob(f"{key}-*")) if not _opened(path)]:
            say(f"{damaged} is damaged, and is built again")
            cache.discard(damaged)

        # Look for every tool now, so that a missing one is reported before minutes of compiling.
        version = nvcc_version(arch)
        for program in REMEDIES:
            need_program(program)
        runtime = need_cuda_file(f"lib/libcudart.so.{version.partition('.')[0]}")
        directory = BuildDirectory(folders.cache_folder("work", folder.name), advance)
        manifest = Manifest(
            key=key, types=tuple(types), variants=tuple(copies), parts=tuple(parts), nvcc=version, gates=make(directory)
        )

        draft = shutil.copytree(directory.output, cache.emptied(directory.folder / "entry"), dirs_exist_ok=True)
        shutil.copyfile(runtime, draft / runtime.name)
        (draft / _MANIFEST).write_text(json.dumps(to_data(manifest)))
        cache.publish(draft, folder, with_checksums=True)
        shutil.rmtree(directory.folder, ignore_errors=True)
        return Build(folder, manifest)


def cached_builds(key: str) -> Iterator[Build]:
    """Yield the undamaged entries whose names begin with this key."""
    return filter(None, map(_opened, sorted(cache.group_folder("builds").glob(f"{key}-*"))))


def _opened(folder: Path) -> Build | None:
    """Read an entry's manifest, or return None if the entry is damaged."""
    with suppress(OSError, ValueError, GatetuneError):
        if cache.is_whole(folder):
            return Build(folder, from_data(Manifest, json.loads((folder / _MANIFEST).read_bytes()), _MANIFEST))
    return None
