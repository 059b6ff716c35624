"""The two builds that run whole models: one of the tree as it is, and one with a patch."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

from kernels.llama.building.attention_kernels import without_logit_caps
from kernels.llama.building.build_directory import BACKEND, BuildDirectory, cuda_options
from kernels.llama.building.builds import (
    DRIVER,
    Advance,
    Build,
    build_key,
    cached,
    cached_builds,
    entry_name,
    mmq_instances,
    short_hash,
    tile_parts,
)
from kernels.llama.building.kept_objects import keep_objects, reusable_objects
from kernels.llama.building.toolkit import find_cuda_file
from kernels.llama.building.trimming import trimmed, with_head_sizes
from kernels.llama.sites import defaults
from kernels.llama.source import CUDA, Tree
from kernels.serving.build import SERVER
from kernels.system.cache import Say, silent
from kernels.system.folders import cache_folder
from search_spaces.errors import GatetuneError
from search_spaces.formats import from_data, to_data
from search_spaces.space import Setting
from search_spaces.tiles import TILE_WIDTHS

_HELD = "kernels.json"
_SOURCE_FOLDERS = ("ggml", "include", "src", "common", "tools", "vendor")
_PARTS = ("CMakeLists.txt", "LICENSE", "cmake", "scripts", "ui", *_SOURCE_FOLDERS)
# The server's chat page would be downloaded, and no test uses it or HTTPS.
_OFFLINE = {"LLAMA_USE_PREBUILT_UI": "OFF", "LLAMA_OPENSSL": "OFF"}
# These are upstream's defaults, which the builds for timing change so as to be quicker to make and to move.
UPSTREAM_OPTIONS = {"GGML_BACKEND_DL": "OFF", "GGML_NATIVE": "ON"}


@dataclass(frozen=True, kw_only=True)
class Needed:
    """The kernels and programs that some tests need."""

    types: tuple[str, ...]
    # The widths of MMQ's tiles. A batch whose own width is not among them runs, but on another.
    tile_widths: tuple[int, ...] = TILE_WIDTHS
    # The types of the KV cache, or none if flash attention is off, and the head sizes, or none for all of them.
    kv_types: tuple[str, ...] = ()
    head_sizes: tuple[int, ...] = ()
    # The heads in a tile of the MMA kernel for attention. If any are named, only those and the vector kernel are built.
    heads_per_tile: tuple[int, ...] = ()
    has_server: bool = False

    @property
    def parts(self) -> list[str]:
        heads = [f"head size {size}" for size in self.head_sizes]
        heads += [f"{count} heads per tile" for count in self.heads_per_tile]
        return [
            *tile_parts(self.tile_widths),
            *(f"{name} KV" for name in self.kv_types),
            *heads,
            *[SERVER] * self.has_server,
        ]


@dataclass(frozen=True, kw_only=True)
class ModelBuilds:
    """With nothing `needed` named, the builds are complete: they have upstream's options and all of its kernels."""

    tree: Tree
    arch: str
    needed: Needed | None
    advance: Advance
    say: Say = silent

    def both(self, edits: Mapping[str, str]) -> tuple[Build, Build]:
        """Return the unpatched build and the one with the edits."""
        default = self.default(edits)
        return default, self.patched(default, edits)

    def default(self, next_edits: Mapping[str, str] | None = None) -> Build:
        """Return the unpatched build. If it must be made, the build with `next_edits` is begun beside it."""
        needed = self.needed
        limits = needed and (needed.kv_types, needed.head_sizes, needed.heads_per_tile)
        kind = [*map(bool, limits)] if limits else self._options(None)
        key = build_key("default" if needed else "complete", self.arch, self.tree.digest(*_SOURCE_FOLDERS), kind)

        def make(directory: BuildDirectory) -> tuple[Setting, ...]:
            with self._compiling_ahead(directory.folder.name, next_edits or {}):
                self._build_programs(directory, needed, {})
            keep_objects(directory, {})
            (directory.output / _HELD).write_text(json.dumps(needed and to_data(needed)))
            return defaults.read_gates(self.tree, self.arch)

        types, parts = (needed.types, needed.parts) if needed else ((), [])
        return cached(key, self.arch, types, (), make, self.advance, self.say, parts)

    def patched(self, default: Build, edits: Mapping[str, str]) -> Build:
        """Return the default build with the edits. Only object files that no cached build has are compiled."""
        # The cached default build may hold more than was asked for, and the two must hold the same.
        held = self.needed and from_data(Needed, json.loads((default.folder / _HELD).read_bytes()), "a build")
        family, key = self._patched_keys(default.folder.name, edits)

        def make(directory: BuildDirectory) -> tuple[Setting, ...]:
            if _are_in_backend(edits):
                for earlier in (default, *cached_builds(family)):
                    _copy(reusable_objects(earlier.folder, edits), directory.folder / "prebuilt")
                self._configure_backend(directory, held, edits)
                directory.make("ggml-cuda")
                if held:
                    directory.close_backend()
                _copy((path for path in programs_in(default.folder) if path.name != BACKEND), directory.output)
            else:
                self._build_programs(directory, held, edits)
            keep_objects(directory, edits)
            return defaults.read_gates(self.tree, self.arch, edits)

        return cached(key, self.arch, default.manifest.types, (), make, self.advance, self.say)

    def _patched_keys(self, default_name: str, edits: Mapping[str, str]) -> tuple[str, str]:
        """Return the key that all patched builds of one default build share, and that of the one with these edits."""
        family = build_key("patched", self.arch, default_name)
        return family, f"{family}-{short_hash(edits)}"

    @contextmanager
    def _compiling_ahead(self, default_name: str, edits: Mapping[str, str]) -> Iterator[None]:
        """While the block runs, compile the edited sources. One of them alone would keep all other cores waiting."""
        sources = [path for path in edits if path.endswith(".cu")] if _are_in_backend(edits) else []

        def compile_sources() -> None:
            # The patched build repeats any step that fails here, and reports it then.
            with suppress(GatetuneError, OSError):
                name = entry_name(self._patched_keys(default_name, edits)[1], self.needed.types if self.needed else ())
                directory = BuildDirectory(cache_folder("work", name), lambda done, total: None)
                self._configure_backend(directory, self.needed, edits)
                directory.compile_on_one_core(sources)

        # An interrupted gatetune does not wait for this thread, and its compilers end when gatetune does.
        thread = Thread(target=compile_sources if sources else None, daemon=True)
        thread.start()
        yield
        thread.join()

    def _configure_backend(self, directory: BuildDirectory, needed: Needed | None, edits: Mapping[str, str]) -> None:
        directory.lay_out(self.tree, ["ggml"], self._trimmed(needed, edits))
        directory.configure(self._options(needed) | {"GGML_CPU": "OFF"})

    def _build_programs(self, directory: BuildDirectory, needed: Needed | None, edits: Mapping[str, str]) -> None:
        servers = [SERVER] * (needed is None or needed.has_server)
        directory.lay_out(self.tree, _PARTS, self._trimmed(needed, edits))
        programs = dict.fromkeys(("GATETUNE_PROGRAMS", "LLAMA_BUILD_COMMON", "LLAMA_BUILD_TOOLS"), "ON")
        programs["LLAMA_BUILD_SERVER"] = "ON" if servers else "OFF"
        directory.configure(self._options(needed) | programs | (_OFFLINE if needed else {"GATETUNE_COMPLETE": "ON"}))
        directory.make("ggml-cuda", "gatetune-bench", "gatetune-logits", "llama-batched-bench", *servers)
        if needed:
            directory.close_backend()

    def _trimmed(self, needed: Needed | None, edits: Mapping[str, str]) -> dict[str, str]:
        if needed is None:
            return dict(edits)
        files = trimmed(dict(edits), self.tree, needed.types, needed.tile_widths)
        files = without_logit_caps(files, self.tree) if needed.heads_per_tile else files
        return with_head_sizes(files, self.tree, needed.head_sizes) if needed.head_sizes else files

    def _options(self, needed: Needed | None) -> dict[str, str]:
        if needed is None:
            has_driver_library = find_cuda_file("lib/stubs/libcuda.so") or find_cuda_file("lib/libcuda.so")
            upstream = UPSTREAM_OPTIONS | {
                "GGML_CUDA_NCCL": "ON",
                "GGML_CUDA_NO_VMM": "OFF" if has_driver_library else "ON",
            }
            return cuda_options(self.tree, self.arch, "[^/]*") | upstream
        vector = "|".join(f"{name}-{name}".lower() for name in needed.kv_types)
        left_out = f"mmq-instance|fattn-vec-instance-(?!{vector})" if vector else "mmq-instance|fattn"
        if heads := "|".join(map(str, needed.heads_per_tile)):
            left_out += f"|fattn-tile-instance|fattn-mma-f16-instance-.*-ncols2_(?!(?:{heads})$)"
        stems = sorted(path.stem for path in (self.tree.root / CUDA).rglob("*.cu"))
        stems = [stem for stem in stems if not re.match(left_out, stem)]
        return cuda_options(self.tree, self.arch, "|".join([DRIVER, mmq_instances(needed.types), *stems]))


def programs_in(folder: Path) -> list[Path]:
    """List a cached build's programs and libraries, without the cache's own records."""
    return sorted(path for path in folder.iterdir() if path.is_file() and path.suffix != ".json")


def _are_in_backend(edits: Mapping[str, str]) -> bool:
    return all(path.startswith(f"{CUDA}/") and path.endswith((".cu", ".cuh")) for path in edits)


def _copy(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for file in [file for file in files if file.parent != folder]:
        shutil.copy(file, folder)
