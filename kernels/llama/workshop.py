"""A copy of llama.cpp's source with its CMake build folder. An interrupted build goes on where it stopped."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernels.llama.source import CUDA, Tree
from kernels.llama.toolkit import NATIVE, compute_capability, need_cuda_file, need_program
from search_spaces.errors import GatetuneError

BACKEND = "libggml-cuda.so"
BASE = "libggml-base.so"
PROGRAM_PARTS = (
    "CMakeLists.txt",
    "LICENSE",
    "cmake",
    "common",
    "ggml",
    "include",
    "src",
    "tools/llama-bench",
    "vendor",
)
# nvcc peaks near this on ggml's largest files.
_BYTES_PER_JOB = 1536 << 20


@dataclass(frozen=True)
class Workshop:
    folder: Path
    # Called with steps done and steps in all.
    advance: Callable[[int, int], None]

    @property
    def output(self) -> Path:
        return self.folder / "build/bin"

    def lay_out(self, tree: Tree, parts: Sequence[str], edits: Mapping[str, str]) -> None:
        """Make the copy equal to the tree's `parts` with the `edits`, touching only files that differ."""
        wanted = {
            f"tree/{path.relative_to(tree.root).as_posix()}": path.read_bytes()
            for part in parts
            for path in [tree.root / part, *(tree.root / part).rglob("*")]
            if path.is_file()
        }
        wanted |= {f"tree/{path}": text.encode("utf-8", "surrogateescape") for path, text in edits.items()}
        wanted |= {f"tree/{CUDA}/{path.name}": path.read_bytes() for path in NATIVE.glob("gatetune*")}
        wanted |= {name: (NATIVE / name).read_bytes() for name in ("CMakeLists.txt", "logits.cpp")}
        for name, content in (wanted | {"left-out.cpp": b""}).items():
            path = self.folder / name
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def configure(self, options: Mapping[str, str]) -> None:
        cache = self.folder / "build/CMakeCache.txt"
        if cache.exists() and f"CMAKE_HOME_DIRECTORY:INTERNAL={self.folder}\n" not in cache.read_text():
            shutil.rmtree(self.folder / "build")  # The cache was moved, and CMake's folders cannot be.
        defaults = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": need_program("ninja"),
            "BUILD_SHARED_LIBS": "ON",
            "GGML_BACKEND_DL": "ON",
            "GGML_NATIVE": "OFF",
            "GGML_CCACHE": "OFF",
            "GGML_OPENMP": "OFF",
        }
        flags = [f"-D{name}={value}" for name, value in {**defaults, **options}.items()]
        self._run([need_program("cmake"), "-G", "Ninja", "-S", ".", "-B", "build", *flags])

    def make(self, *targets: str) -> None:
        cores = len(os.sched_getaffinity(0))
        jobs = max(1, min(cores, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_JOB))
        self._run([need_program("ninja"), "-C", "build", f"-j{jobs}", *targets])

    def close_backend(self) -> None:
        """Define every function whose source was left out, as one that aborts with its name, and link again."""
        undefined = self._symbols(BACKEND, "--undefined-only") - self._symbols(BASE, "--defined-only")
        # The system's and CUDA's own symbols carry a version.
        names = sorted(name for name in undefined if "@" not in name)
        lines = ['#include "ggml.h"']
        for index, name in enumerate(names):
            lines.append(f'void left_out_{index}() __asm__("{name}");')
            lines.append(f'void left_out_{index}() {{ GGML_ABORT("gatetune built this backend without {name}"); }}')
        (self.folder / "left-out.cpp").write_text("\n".join(lines) + "\n")
        self.make("ggml-cuda")

    def _symbols(self, library: str, which: str) -> set[str]:
        listing = subprocess.check_output([need_program("nm"), "-D", which, self.output / library], text=True)
        return {line.split()[-1] for line in listing.splitlines() if line.split()[-2] != "w"}

    def _run(self, command: Sequence[str]) -> None:
        log = self.folder / "build.log"
        first_error = None
        # The copy must not take its revision from a repository that happens to hold the cache.
        environment = os.environ | {"NINJA_STATUS": "[%f/%t] ", "GIT_CEILING_DIRECTORIES": str(self.folder)}
        with (
            log.open("a") as record,
            subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                text=True, errors="replace",
            ) as process,
        ):  # fmt: skip
            for line in process.stdout or ():
                record.write(line)
                if step := re.match(r"\[(\d+)/(\d+)\]", line):
                    self.advance(int(step[1]), int(step[2]))
                elif first_error is None and re.search(r"\berror\b ?[:#]|CMake Error|nvcc fatal", line):
                    first_error = line.strip()[-300:]
        if process.returncode:
            raise GatetuneError(f"building llama.cpp failed: {first_error or 'no error was printed'}; see {log}")


def cuda_options(tree: Tree, arch: str, sources: str) -> dict[str, str]:
    """CMake options for the CUDA backend, built from the `.cu` files whose stems match the pattern `sources`."""
    headers = ["cublas_v2.h", *(["nvml.h"] if "<nvml.h>" in tree.read(f"{CUDA}/ggml-cuda.cu") else [])]
    return {
        "GGML_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": need_program("nvcc"),
        "CMAKE_CUDA_ARCHITECTURES": f"{compute_capability(arch) // 10}-real",
        "GGML_CUDA_GRAPHS": "ON",
        "GGML_CUDA_NCCL": "OFF",
        # The other allocator links the driver, which a build machine may lack.
        "GGML_CUDA_NO_VMM": "ON",
        "GATETUNE_INCLUDES": ";".join(dict.fromkeys(str(need_cuda_file(f"include/{h}").parent) for h in headers)),
        "GATETUNE_SOURCES": sources,
    }
