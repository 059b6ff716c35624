"""A copy of llama.cpp's source with its CMake build folder. An interrupted build goes on where it stopped."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernels.llama.building.toolkit import NATIVE, Cublas, compute_capability, need_cuda_file, need_program
from kernels.llama.sites.overrides import overrides_header
from kernels.llama.source import CUDA, Tree
from kernels.system.child import CORES
from kernels.system.processes import ProgramError, started

BACKEND = "libggml-cuda.so"
BASE = "libggml-base.so"
# CMake puts the CUDA backend's object files here, within the build folder.
OBJECTS = f"tree/{CUDA}/CMakeFiles/ggml-cuda.dir"
_PROJECT_FILES = ("CMakeLists.txt", "bench.cpp", "logits.cpp", "reuse-object.sh")
# nvcc needs about this much memory for ggml's largest files.
_BYTES_PER_JOB = 1536 << 20
# CMake gives an error's text on the indented lines that follow it.
_ERROR = re.compile(
    r"^CMake Error.*(?:\n+ +\S.*){0,4}|^.*(?:\berror\b ?[:#]|\bfatal +:|No space left|\bKilled\b|\bld: (?!warning)).*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class BuildDirectory:
    folder: Path
    # This is called with the number of finished build steps and their total.
    advance: Callable[[int, int], None]
    # The folder of a CMake project to build as it is, in place of a copy that `lay_out` makes.
    project: Path = Path()

    @property
    def output(self) -> Path:
        return self.folder / "build/bin"

    def lay_out(self, tree: Tree, parts: Sequence[str], edits: Mapping[str, str]) -> None:
        """Make the copy equal to the tree's `parts` with the `edits`, touching only files that differ."""
        paths = (path for part in parts for path in [tree.root / part, *(tree.root / part).rglob("*")])
        files = filter(Path.is_file, paths)
        wanted = {f"tree/{path.relative_to(tree.root).as_posix()}": path.read_bytes() for path in files}
        wanted |= {f"tree/{path}": text.encode("utf-8", "surrogateescape") for path, text in edits.items()}
        wanted |= {f"tree/{CUDA}/{path.name}": path.read_bytes() for path in NATIVE.glob("gatetune*")}
        wanted[f"tree/{CUDA}/gatetune-overrides.cuh"] = overrides_header().encode()
        wanted |= {name: (NATIVE / name).read_bytes() for name in _PROJECT_FILES}
        for name, content in (wanted | {"left-out.cpp": b""}).items():
            path = self.folder / name
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def configure(self, options: Mapping[str, str]) -> None:
        defaults = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": need_program("ninja"),
            "BUILD_SHARED_LIBS": "ON",
            "GGML_BACKEND_DL": "ON",
            "GGML_NATIVE": "OFF",
            "GGML_CCACHE": "OFF",
            # This is upstream's default. Without it, ggml's idle threads spin on every core while the GPU works.
            "GGML_OPENMP": "ON",
        }
        flags = [f"-D{name}={value}" for name, value in {**defaults, **options}.items()]
        command = [need_program("cmake"), "-G", "Ninja", "-S", str(self.project), "-B", "build", *flags]
        # CMake's cache is valid only if CMake ran to its end, in this folder and with these options.
        note, wanted = self.folder / "configured.json", json.dumps([str(self.folder), command]).encode()
        if not note.exists() or note.read_bytes() != wanted:
            (self.folder / "build/CMakeCache.txt").unlink(missing_ok=True)
            shutil.rmtree(self.folder / "build/CMakeFiles", ignore_errors=True)
        note.unlink(missing_ok=True)
        self._run(command)
        note.write_bytes(wanted)

    def make(self, *targets: str) -> None:
        jobs = max(1, min(CORES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_JOB))
        self._run([need_program("ninja"), "-C", "build", f"-j{jobs}", *targets])

    def compile_on_one_core(self, sources: Sequence[str]) -> None:
        """Compile some of the CUDA backend's sources, which are named by their paths in the tree."""
        objects = (f"{OBJECTS}/{Path(path).relative_to(CUDA)}.o" for path in sources)
        self._run([need_program("ninja"), "-C", "build", "-j1", *objects])

    def files_read(self) -> dict[str, list[str]]:
        """List, for each object file, the files of the tree that the compiler read for it."""
        listing = self._run([need_program("ninja"), "-C", "build", "-t", "deps"])
        tree = (self.folder / "tree").resolve()
        objects = {}
        for name, lines in re.findall(r"^(\S.*): #deps .*\n((?: {4}.*\n)*)", listing, re.MULTILINE):
            paths = {os.path.normpath(self.folder.resolve() / "build" / line[4:]) for line in lines.splitlines()}
            in_tree = (Path(path) for path in paths if path.startswith(f"{tree}/"))
            objects[name] = sorted(path.relative_to(tree).as_posix() for path in in_tree)
        return objects

    def close_backend(self) -> None:
        """Define every function whose source was left out, as one that aborts with its name, and link again.

        This is not for a complete build. It links the driver and NCCL, whose functions would be taken for such ones.
        """
        undefined = self._symbols(BACKEND, "--undefined-only") - self._symbols(BASE, "--defined-only")
        # The symbols of the system, the CUDA runtime and cuBLAS carry a version.
        names = sorted(name for name in undefined if "@" not in name)
        lines = ['#include "ggml.h"']
        for index, name in enumerate(names):
            lines.append(f'void left_out_{index}() __asm__("{name}");')
            lines.append(f'void left_out_{index}() {{ GGML_ABORT("gatetune built this backend without {name}"); }}')
        (self.folder / "left-out.cpp").write_text("\n".join(lines) + "\n")
        self.make("ggml-cuda")

    def _symbols(self, library: str, which: str) -> set[str]:
        listing = self._run([need_program("nm"), "-D", which, str(self.output / library)])
        return set(re.findall(r"^[\da-f ]+ [^w\s] (\S+)$", listing, re.MULTILINE))

    def _run(self, command: Sequence[str]) -> str:
        log, lines = self.folder / "build.log", []
        # The copy must not take its revision from a repository that happens to hold the cache.
        environment = os.environ | {"NINJA_STATUS": "[%f/%t] ", "GIT_CEILING_DIRECTORIES": str(self.folder)}
        outputs = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with (
            log.open("a", buffering=1, encoding="utf-8") as record,
            started(command, alone_in=self.folder, cwd=self.folder, env=environment, **outputs) as process,
        ):
            for line in process.stdout or ():
                record.write(line)
                lines.append(line)
                if step := re.match(r"\[(\d+)/(\d+)\]", line):
                    self.advance(int(step[1]), int(step[2]))
        if process.returncode:
            found = _ERROR.search("".join(lines))
            cause = found[0] if found else "".join(lines[-1:]) + f" (exit status {process.returncode})"
            remedy = f"see {log}, and delete its folder to start afresh"
            raise ProgramError(f"building llama.cpp failed: {_shortened(cause)}; {remedy}")
        return "".join(lines)


def _shortened(error: str) -> str:
    """Put an error on one line, and leave out the folders of the files that it names."""
    return " ".join(re.sub(r"(?<!\S)/[^:()\n]*/tree/", "", error).split())[:400]


def cuda_options(tree: Tree, arch: str, sources: str) -> dict[str, str]:
    """Return the CMake options that build the CUDA backend from the `.cu` files whose stems match `sources`."""
    headers = ["cublas_v2.h", *(["nvml.h"] if "<nvml.h>" in tree.read(f"{CUDA}/ggml-cuda.cu") else [])]
    return {
        "GGML_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": need_program("nvcc"),
        "CMAKE_CUDA_ARCHITECTURES": f"{compute_capability(arch) // 10}-real",
        "GGML_CUDA_GRAPHS": "ON",
        "GGML_CUDA_NCCL": "OFF",
        # ggml's virtual-memory allocator links the driver library, which a build machine may lack.
        "GGML_CUDA_NO_VMM": "ON",
        "GATETUNE_INCLUDES": ";".join(dict.fromkeys(str(need_cuda_file(f"include/{h}").parent) for h in headers)),
        "GATETUNE_CUBLAS": ";".join(map(str, Cublas.find().libraries)),
        "GATETUNE_SOURCES": sources,
    }
