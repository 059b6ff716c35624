"""The builds of llama.cpp that gatetune caches. An entry holds only libraries and programs, and can be moved."""

import hashlib
import json
import platform
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernels import cache
from kernels.cache import Say, silent
from kernels.folders import cache_folder
from kernels.llama import instrument
from kernels.llama.instrument import Variant
from kernels.llama.shipped import read_gates
from kernels.llama.source import CUDA, Tree
from kernels.llama.toolkit import NATIVE, REMEDIES, Cublas, need_cuda_file, need_program, nvcc_version
from kernels.llama.workshop import BACKEND, PROGRAM_PARTS, Workshop, cuda_options
from search_spaces.errors import GatetuneError
from search_spaces.formats import from_data, to_data
from search_spaces.space import Setting

Advance = Callable[[int, int], None]

_DRIVER = "gatetune[^/]*"
_OBJECTS = "objects"
_MANIFEST = "manifest.json"
# What the timed ops launch: matmuls, the ops that fuse with them, and the router's.
BENCH_SOURCES = f"{_DRIVER}|ggml-cuda|mmvq|mmq|mmq-few|mmid|mmvf|mmf|quantize|unary|binbcast|fwht"
BENCH_SOURCES += "|softmax|argsort|getrows|sumrows|clamp|topk-moe"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    # All that must be equal for the entry to serve. It may hold more types and variants than are asked for.
    key: str
    types: tuple[str, ...]
    variants: tuple[Variant, ...] = ()
    nvcc: str
    gates: tuple[Setting, ...]


@dataclass(frozen=True)
class Build:
    folder: Path
    manifest: Manifest


def kernel_digest(tree: Tree) -> str:
    """Tells one set of CUDA kernels from another."""
    return tree.digest(CUDA)


def bench_build(
    tree: Tree, arch: str, types: Sequence[str], variants: Sequence[Variant], advance: Advance, say: Say = silent
) -> Build:
    """The instrumented backend."""
    sample = instrument.instrumented(tree, ["Q4_0"], [Variant(1, 1, False)], [])
    key = _key("bench", arch, tree.digest("ggml"), sample, BENCH_SOURCES)

    def make(shop: Workshop) -> tuple[Setting, ...]:
        gates = read_gates(tree, arch)
        prefetching = [str(each.type) for each in gates if each.gate == "mmvq_prefetch" and each.value]
        options = cuda_options(tree, arch, f"{BENCH_SOURCES}|{_mmq_instances(types)}")
        shop.lay_out(tree, ["ggml"], instrument.instrumented(tree, types, variants, prefetching))
        shop.configure(options | {"GGML_CPU": "OFF"})
        shop.make("ggml-cuda")
        shop.close_backend()
        return gates

    return cached(key, arch, types, variants, make, advance, say)


def shipped_build(
    tree: Tree, arch: str, types: Sequence[str], flash_attention: bool, advance: Advance, say: Say = silent
) -> Build:
    """llama-bench and the logits program on the tree as it is. The entry keeps the backend's object files too."""
    key = _key("shipped", arch, tree.digest("ggml", "src", "common", "tools/llama-bench"), flash_attention)

    def make(shop: Workshop) -> tuple[Setting, ...]:
        left_out = ("mmq-instance", *(() if flash_attention else ("fattn",)))
        stems = sorted(path.stem for path in (tree.root / CUDA).rglob("*.cu") if not path.stem.startswith(left_out))
        options = _with_cublas(cuda_options(tree, arch, "|".join([_DRIVER, _mmq_instances(types), *stems])))
        shop.lay_out(tree, PROGRAM_PARTS, instrument.trimmed({}, tree, types))
        shop.configure(options | {"GATETUNE_PROGRAMS": "ON", "LLAMA_BUILD_COMMON": "ON", "LLAMA_OPENSSL": "OFF"})
        shop.make("ggml-cuda", "llama-bench", "gatetune-logits")
        shop.close_backend()
        _copy((shop.folder / "build").rglob("*.cu.o"), shop.output / _OBJECTS)
        return read_gates(tree, arch)

    return cached(key, arch, types, (), make, advance, say)


def patched_build(
    tree: Tree, arch: str, shipped: Build, edits: Mapping[str, str], advance: Advance, say: Say = silent
) -> Build:
    """The shipped build with only the edited files compiled again, so that nothing else can differ."""
    types = shipped.manifest.types

    def make(shop: Workshop) -> tuple[Setting, ...]:
        stems = [Path(path).stem for path in edits]
        objects = [path for path in (shipped.folder / _OBJECTS).iterdir() if path.name.partition(".")[0] not in stems]
        _copy(objects, shop.folder / "prebuilt")
        shop.lay_out(tree, ["ggml"], instrument.trimmed(dict(edits), tree, types))
        shop.configure(_with_cublas(cuda_options(tree, arch, "|".join(stems))) | {"GGML_CPU": "OFF"})
        shop.make("ggml-cuda")
        shop.close_backend()
        _copy((path for path in shipped.folder.iterdir() if _is_carried(path)), shop.output)
        return read_gates(tree, arch, edits)

    return cached(_key("patched", arch, shipped.folder.name, edits), arch, types, (), make, advance, say)


def _is_carried(path: Path) -> bool:
    """Whether a file of the shipped build goes into the patched one as it is."""
    return path.is_file() and path.name != BACKEND and path.suffix != ".json"


def _with_cublas(options: dict[str, str]) -> dict[str, str]:
    return options | {"GATETUNE_CUBLAS": ";".join(map(str, Cublas.find().libraries))}


def _copy(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for file in [file for file in files if file.parent != folder]:
        shutil.copy(file, folder)


def _mmq_instances(types: Sequence[str]) -> str:
    return "|".join(f"mmq-instance-{name.lower()}" for name in types)


def _key(kind: str, arch: str, *inputs: object) -> str:
    ours = [path.read_text() for path in sorted(NATIVE.iterdir()) if path.is_file()]
    return f"{kind}-{arch}-{_hash([platform.machine(), ours, inputs])}"


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def cached(
    key: str,
    arch: str,
    types: Sequence[str],
    variants: Sequence[Variant],
    make: Callable[[Workshop], tuple[Setting, ...]],
    advance: Advance,
    say: Say,
) -> Build:
    """An entry with the key that holds the types and variants. If there is none, `make` builds it."""
    if platform.system() != "Linux":
        raise GatetuneError("building llama.cpp's CUDA kernels needs Linux; on Windows, run gatetune under WSL")
    folder = cache.group_folder("builds") / f"{key}-{_hash([types, variants])}"

    def serving() -> Build | None:
        for build in filter(None, map(_opened, sorted(folder.parent.glob(f"{key}-*")))):
            if set(types) <= set(build.manifest.types) and set(variants) <= set(build.manifest.variants):
                # A kill may have come between the entry's arrival and the clearing of its workshop.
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

        # All that may be missing is looked for before minutes are spent.
        version = nvcc_version(arch)
        for program in REMEDIES:
            need_program(program)
        runtime = need_cuda_file(f"lib/libcudart.so.{version.partition('.')[0]}")
        shop = Workshop(cache_folder("work", folder.name), advance)
        manifest = Manifest(key=key, types=tuple(types), variants=tuple(variants), nvcc=version, gates=make(shop))

        draft = shutil.copytree(shop.output, cache.emptied(shop.folder / "entry"), dirs_exist_ok=True)
        shutil.copyfile(runtime, draft / runtime.name)
        (draft / _MANIFEST).write_text(json.dumps(to_data(manifest)))
        cache.publish(draft, folder, with_checksums=True)
        shutil.rmtree(shop.folder, ignore_errors=True)
        return Build(folder, manifest)


def _opened(folder: Path) -> Build | None:
    """Nothing for an entry that is damaged."""
    with suppress(OSError, ValueError, GatetuneError):
        if cache.is_whole(folder):
            return Build(folder, from_data(Manifest, json.loads((folder / _MANIFEST).read_bytes()), _MANIFEST))
    return None
