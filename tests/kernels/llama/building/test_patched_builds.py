"""A patched build compiles every object file that an edit reaches, and no other. A complete build starts."""

import re
import subprocess
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernels.llama.building import model_builds
from kernels.llama.building.build_directory import BACKEND, OBJECTS, BuildDirectory, cuda_options
from kernels.llama.building.kept_objects import keep_objects, reusable_objects
from kernels.llama.building.trimming import trimmed, with_head_sizes
from kernels.llama.sites.defaults import read_gates
from kernels.llama.source import CUDA, PINNED, open_tree, release_tree
from kernels.system.processes import ProgramError
from tests.stand_ins.no_gpu import DEVICE
from tests.stand_ins.nvcc import needs_nvcc, without_device_code
from tests.stand_ins.tables import every_gate
from tests.stand_ins.toolchain import Toolchain, write_tree
from tuner.optimizing.gates import complete_servers
from tuner.progress import Listener

DRIVER_USERS = (f"{CUDA}/ggml-cuda.cu", f"{CUDA}/common.cuh")


@pytest.mark.slow
def test_trimming_keeps_an_edit_to_each_file_that_it_trims():
    tree = release_tree(PINNED, print)
    paths = [f"{CUDA}/mmq.cuh", f"{CUDA}/mmvq.cu", f"{CUDA}/template-instances/fattn-vec-instance-f16-f16.cu"]
    edits = {path: tree.read(path) + "// an edit\n" for path in paths}
    files = with_head_sizes(trimmed(edits, tree, ["Q4_K"]), tree, [128])
    assert all(files[path].endswith("// an edit\n") and files[path] != edits[path] for path in paths)
    assert "(128," in files[paths[2]] and "(256," not in files[paths[2]]


@pytest.mark.parametrize(
    ("own", "wanted", "reused"),
    [
        ({}, {"shared.cuh": "new"}, "c"),
        ({}, {"a.cu": "new"}, "bc"),
        ({"shared.cuh": "new", "a.cu": "new"}, {"shared.cuh": "new", "a.cu": "newer"}, "bc"),
        ({"shared.cuh": "new", "c.cu": "new"}, {"c.cu": "new"}, "c"),
    ],
    ids=["a header", "a source", "an equal edit", "a withdrawn edit"],
)
def test_an_object_is_reused_only_if_every_file_that_it_read_has_the_same_text(tmp_path, own, wanted, reused):
    files_read = {"a.cu.o": ["a.cu", "shared.cuh"], "b.cu.o": ["b.cu", "shared.cuh"], "c.cu.o": ["c.cu"], "d.cu.o": []}
    directory = SimpleNamespace(folder=tmp_path, output=tmp_path / "build/bin", files_read=lambda: files_read)
    directory.output.mkdir(parents=True)
    for name in files_read:
        (tmp_path / "build" / name).write_text(name[0])
    keep_objects(directory, own)
    assert "".join(path.read_text() for path in reusable_objects(directory.output, wanted)) == reused


@pytest.mark.parametrize("fails_ahead", [False, True])
def test_the_edited_sources_are_compiled_in_the_patched_builds_folder_while_the_default_is_made(
    tmp_path, monkeypatch, fails_ahead
):
    Toolchain(tmp_path, monkeypatch)
    tree = open_tree(str(write_tree(tmp_path / "llama.cpp")), print)
    compiled, has_begun, make = [], threading.Event(), BuildDirectory.make

    def compile_ahead(directory, sources):
        compiled.append((directory.folder.name, sources))
        has_begun.set()
        if fails_ahead:
            raise ProgramError("nvcc was killed")

    def make_later(directory, *_):
        assert has_begun.wait(60)
        make(directory, "ggml-cuda")

    monkeypatch.setattr(BuildDirectory, "compile_on_one_core", compile_ahead)
    monkeypatch.setattr(BuildDirectory, "make", make_later)
    monkeypatch.setattr(model_builds.ModelBuilds, "_options", lambda *_: {})
    monkeypatch.setattr(model_builds.defaults, "read_gates", lambda *_: ())
    pair = model_builds.ModelBuilds(tree=tree, arch="sm_90", needed=None, advance=lambda done, total: None)
    edits = {f"{CUDA}/mmvq.cu": "edited", f"{CUDA}/mmq.cuh": "edited"}
    builds = pair.both(edits)
    assert pair.both(edits) == builds
    assert compiled == [(builds[1].folder.name, [f"{CUDA}/mmvq.cu"])]


@pytest.mark.matrix
@needs_nvcc
def test_a_real_build_lists_the_headers_that_it_read_and_reuses_the_objects_that_it_is_given(tmp_path):
    tree, directory = release_tree(PINNED, print), BuildDirectory(tmp_path / "my build", lambda done, total: None)
    directory.lay_out(tree, ["ggml"], {})
    (directory.folder / "prebuilt").mkdir()
    (directory.folder / "prebuilt/arange.cu.o").write_text("reused")
    directory.configure(cuda_options(tree, "sm_90", "clamp|arange") | {"GGML_CPU": "OFF"})
    directory.compile_on_one_core([f"{CUDA}/clamp.cu", f"{CUDA}/arange.cu"])
    assert (directory.folder / "build" / OBJECTS / "arange.cu.o").read_text() == "reused"
    read = set(directory.files_read()[f"{OBJECTS}/clamp.cu.o"])
    assert {f"{CUDA}/clamp.cu", f"{CUDA}/common.cuh"} <= read and f"{CUDA}/mmq.cuh" not in read


@pytest.fixture
def driver_library(tmp_path, monkeypatch):
    """A library to link in place of the driver, as a whole toolkit has. Like the real one, it is unversioned."""
    names = set(re.findall(r"\b(cu[A-Z]\w+)\(", "".join(map(release_tree(PINNED, print).read, DRIVER_USERS))))
    folder = tmp_path / "nvidia/driver/lib/stubs"
    folder.mkdir(parents=True)
    (folder / "driver.c").write_text("".join(f"int {name}() {{ return 1; }}\n" for name in names))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.c", "-olibcuda.so"], cwd=folder, check=True
    )
    (tmp_path / "libcuda.so.1").symlink_to(folder / "libcuda.so")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CMAKE_LIBRARY_PATH", str(folder))
    return tmp_path / "libcuda.so.1"


@pytest.mark.matrix
@needs_nvcc
def test_complete_builds_link_start_and_still_call_the_driver(driver_library, monkeypatch):
    without_device_code(monkeypatch)
    tree = release_tree(PINNED, print)
    servers = complete_servers(DEVICE, tree, every_gate(shipped=read_gates(tree, DEVICE.arch)), Listener())
    assert len({each.program for each in servers.values()}) == 2
    for server in servers.values():
        assert "cuMemCreate" in subprocess.check_output(["nm", "-D", "-u", server.program.parent / BACKEND], text=True)
        env = {**server.env, "LD_PRELOAD": str(driver_library), "LD_BIND_NOW": "1"}
        assert replace(server, env=env).describe("--port")
