"""The builds of llama.cpp that gatetune caches. An entry holds only libraries and programs, and can be moved."""

import hashlib
import json
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernels.folders import cache_folder, cache_lock
from kernels.llama import instrument
from kernels.llama.instrument import Variant
from kernels.llama.shipped import read_gates
from kernels.llama.source import CUDA, Tree
from kernels.llama.toolkit import NATIVE, Cublas, need_cuda_file, need_program
from kernels.llama.workshop import BACKEND, PROGRAM_PARTS, Workshop, cuda_options
from search_spaces.errors import GatetuneError
from search_spaces.formats import from_data, to_data
from search_spaces.space import Setting

Advance = Callable[[int, int], None]

_DRIVER = "gatetune[^/]*"
_OBJECTS = "objects"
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


def bench_build(tree: Tree, arch: str, types: Sequence[str], variants: Sequence[Variant], advance: Advance) -> Build:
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

    return _cached(key, types, variants, make, advance)


def shipped_build(tree: Tree, arch: str, types: Sequence[str], flash_attention: bool, advance: Advance) -> Build:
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

    return _cached(key, types, (), make, advance)


def patched_build(tree: Tree, arch: str, shipped: Build, edits: Mapping[str, str], advance: Advance) -> Build:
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
        _copy((path for path in shipped.folder.iterdir() if path.is_file() and path.name != BACKEND), shop.output)
        return read_gates(tree, arch, edits)

    return _cached(_key("patched", arch, shipped.folder.name, edits), types, (), make, advance)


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


def _cached(
    key: str,
    types: Sequence[str],
    variants: Sequence[Variant],
    make: Callable[[Workshop], tuple[Setting, ...]],
    advance: Advance,
) -> Build:
    if platform.system() != "Linux":
        raise GatetuneError("building llama.cpp's CUDA kernels needs Linux; on Windows, run gatetune under WSL")
    folder = cache_folder("builds") / f"{key}-{_hash([types, variants])}"
    with cache_lock(key):
        for path in sorted(folder.parent.glob(f"{key}-*/manifest.json")):
            manifest = from_data(Manifest, json.loads(path.read_text()), str(path), f"delete {path.parent}")
            if set(types) <= set(manifest.types) and set(variants) <= set(manifest.variants):
                return Build(path.parent, manifest)

        version = re.findall(r"V(\d[\d.]+)", subprocess.check_output([need_program("nvcc"), "--version"], text=True))[0]
        shop = Workshop(cache_folder("work", folder.name), advance)
        manifest = Manifest(key=key, types=tuple(types), variants=tuple(variants), nvcc=version, gates=make(shop))

        partial = shop.folder / "entry"
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(shop.output, partial)
        shutil.copy(need_cuda_file(f"lib/libcudart.so.{version.partition('.')[0]}"), partial)
        (partial / "manifest.json").write_text(json.dumps(to_data(manifest)))
        partial.rename(folder)
        shutil.rmtree(shop.folder)
        return Build(folder, manifest)
