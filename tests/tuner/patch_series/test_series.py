"""The series from the packaged results, applied to the pinned release."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from kernels.llama.building.build_directory import OBJECTS, BuildDirectory, cuda_options
from kernels.llama.sites.defaults import read_gates
from kernels.llama.source import CUDA, PINNED, Tree, release_tree
from tests.stand_ins.nvcc import needs_nvcc, without_device_code

pytestmark = pytest.mark.slow
# For each header of templates, a file that instantiates them.
INSTANCES = {
    "mmq.cuh": "template-instances/mmq-instance-q4_k",
    "fattn-common.cuh": "template-instances/fattn-mma-f16-instance-ncols1_16-ncols2_4",
}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for part in (CUDA, "ggml/include"):
        shutil.copytree(release_tree(PINNED, print).root / part, tmp_path / "llama.cpp" / part)
    (tmp_path / "gitconfig").write_text('[user]\nname = "Zoë Test"\nemail = zoe@example.org\n', "utf-8")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    for name in ("AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"):
        monkeypatch.delenv(f"GIT_{name}", raising=False)
    monkeypatch.chdir(tmp_path / "llama.cpp")
    for command in ("init -q", "add .", "commit -qm release"):
        git(*command.split())
    return Tree(tmp_path / "llama.cpp")


def git(*arguments):
    return subprocess.check_output(["git", *arguments], encoding="utf-8")


def test_git_am_takes_each_patch_and_each_changes_only_the_gates_that_it_names(gatetune, checkout, tmp_path):
    types = ("--type", "Q4_K", "--type", "F32")
    said = gatetune("export", "h100", "--format", "series", *types, "-o", tmp_path / "my series").err
    assert "AGENTS.md" in said
    *tuning, fix = sorted((tmp_path / "my series").glob("*.patch"))
    assert len(tuning) >= 3 and "expert" in fix.name
    # This gate doubles a prompt's speed. Neither attention's many depths nor the types left out may put it later.
    assert "mmq_max_batch" in tuning[0].name

    before, elsewhere = read_gates(checkout, "sm_90"), read_gates(checkout, "sm_89")
    for patch in tuning:
        git("am", "-q", patch)
        author, subject, body = git("log", "-1", "--format=%an%n%s%n%b").split("\n", 2)
        assert (author, body.strip()) == ("Zoë Test", "")
        assert int(re.search(r"(\d+) insertion", git("show", "--shortstat"))[1]) <= 80
        after = read_gates(checkout, "sm_90")
        gates = {each.gate for each in after if each not in before} | {
            each.gate for each in before if each not in after
        }
        assert gates == set(subject.split()[2:-2]) - {"and"}
        before = after
        evidence = patch.with_suffix(".md").read_text()
        assert all(title in evidence for title in ("### Whole models", "### Cards affected", "gatetune verify"))
    git("am", "-q", fix)
    assert read_gates(checkout, "sm_89") == elsewhere


@pytest.mark.matrix
def test_a_verified_rule_that_is_harmful_without_an_unverified_one_is_left_out(gatetune, checkout, tmp_path):
    # At batch 7, Q6_K experts on MMQ are slower unless their fusion with GLU is off, and that rule is not verified.
    export = ("export", "h100", "h200", "--format", "series", "--type", "Q6_K")
    gatetune(*export, "-o", tmp_path / "all")
    said = gatetune(*export, "--verified", "-o", tmp_path / "verified").err
    assert re.search(r"Leaving out moe_mmvq_max_batch Q6_K: .* slows a model", " ".join(said.split()))
    assert [len(list((tmp_path / each).glob("*moe_mmvq_max_batch*.patch"))) for each in ("all", "verified")] == [1, 0]


@pytest.mark.matrix
@needs_nvcc
def test_the_source_compiles_after_each_patch(gatetune, checkout, tmp_path, monkeypatch):
    without_device_code(monkeypatch)
    gatetune("export", "h100", "--format", "series", "-o", tmp_path / "series")
    tree, directory = release_tree(PINNED, print), BuildDirectory(tmp_path / "build", lambda done, total: None)
    patches, edits = sorted((tmp_path / "series").glob("*.patch")), {}
    assert len(patches) >= 4
    for patch in patches:
        git("am", "-q", patch)
        changed = git("show", "--name-only", "--format=").split()
        edits |= {path: checkout.read(path) for path in changed}
        directory.lay_out(tree, ["ggml"], edits)
        directory.configure(cuda_options(tree, "sm_90", "[^/]*") | {"GGML_CPU": "OFF"})
        objects = [f"{OBJECTS}/{INSTANCES.get(Path(path).name, Path(path).stem)}.cu.o" for path in changed]
        directory.make(*objects)
        assert set(changed) <= {path for each in objects for path in directory.files_read()[each]}
