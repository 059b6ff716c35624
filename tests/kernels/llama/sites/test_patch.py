"""Patches against real llama.cpp releases. What a patched tree does is read by compiling its gate functions."""

import re
import shutil
import subprocess
from dataclasses import replace
from itertools import product, starmap

import pytest

import tuner
from kernels.llama.cpp import SiteError, code_only
from kernels.llama.sites.defaults import read_gates
from kernels.llama.sites.lookup import MMVQ, absent_gates
from kernels.llama.sites.patch import confirm_states, patched_files, unified_diff
from kernels.llama.source import CUDA, PINNED, Tree, release_tree
from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.catalog.llama_gates import with_every_gate
from search_spaces.errors import GatetuneError, InputError
from search_spaces.space import look_up
from search_spaces.work import Case
from tests.stand_ins.damage import ODD
from tests.stand_ins.tables import changed, cuda_table, every_gate
from tuner.progress import Listener
from tuner.results.lookup import Found
from tuner.results.patching import patch

pytestmark = pytest.mark.slow

FEW, MAIN = f"{CUDA}/mmq-few.cu", f"{CUDA}/ggml-cuda.cu"
RELEASES = ["0.3.35", "0.3.36", PINNED]
NEWEST_GATES = {"mmq_few_min_batch", "mmq_occupancy", "fattn_whole_tiles", "gdn_mma"}
POINTS = list(product(range(1, 9), (1, 2047, 2048, 3071, 3072, 4095, 4096, 8191, 8192), (127, 128, 129)))


def copy_of(version, folder):
    for part in (CUDA, "ggml/include"):
        shutil.copytree(release_tree(version, print).root / part, folder / part)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return Tree(folder)


def apply(tree, diff):
    subprocess.run(["git", "apply"], input=diff, cwd=tree.root, check=True)


def apply_table(tree, table):
    apply(tree, unified_diff(tree, patched_files(tree, [table])).encode())


def values(settings, like):
    """Each gate's value at every point, for the gates and types in `like`."""
    found = {}
    for gate, name in {(setting.gate, setting.type) for setting in like}:
        own = [setting for setting in settings if setting.gate == gate and setting.type in (name, None)]
        found[gate, name] = [look_up(own, gate, Case("", name, rows, 0, batch, n)) for batch, rows, n in POINTS]
    return found


def in_ci_or_matrix(version, arch):
    is_in_ci = (version, arch) in ((PINNED, "sm_121"), ("0.3.35", "sm_121"))
    return pytest.param(version, arch, marks=() if is_in_ci else pytest.mark.matrix)


@pytest.mark.parametrize(
    ("version", "arch"),
    [
        *starmap(in_ci_or_matrix, product(RELEASES[:2], ["sm_90", "sm_121"])),
        *starmap(in_ci_or_matrix, product([PINNED], ["sm_86", "sm_89", "sm_90", "sm_120", "sm_121"])),
    ],
)
def test_the_patched_tree_states_the_table_and_leaves_other_architectures_alone(tmp_path, version, arch):
    tree, other = copy_of(version, tmp_path), "sm_120" if arch == "sm_89" else "sm_89"
    before, others = read_gates(tree, arch), read_gates(tree, other)
    table = every_gate(arch, shipped=before)
    apply_table(tree, table)
    assert values(read_gates(tree, arch), before) == values(table.settings, before)
    assert read_gates(tree, other) == others


@pytest.mark.parametrize(
    ("version", "absent"),
    list(zip(RELEASES, [{*NEWEST_GATES, "mmvq_prefetch"}, NEWEST_GATES, set()], strict=True)),
)
def test_gates_that_a_release_lacks_are_named(version, absent):
    assert set(absent_gates(release_tree(version, print))) == absent


def test_the_generic_values_are_those_of_the_pinned_release():
    gates = read_gates(release_tree(PINNED, print), "sm_90")
    assert values(llama_cuda_space().generic, gates) == values(gates, gates)


def test_an_architectures_own_block_is_updated_in_place():
    tree = release_tree(PINNED, print)
    table = cuda_table([changed("mmvq_max_batch", "Q2_K", 6, 4)], "NVIDIA GeForce RTX 4090", "sm_89")
    diff = unified_diff(tree, patched_files(tree, [table]))
    assert re.findall(r"^[+-] +(.*)", diff, re.MULTILINE) == ["return ne11 <= 4;", "return ne11 <= 6;"]


@pytest.mark.matrix
def test_a_patched_tree_takes_another_architecture_and_a_newer_table(tmp_path):
    tree = copy_of(PINNED, tmp_path)
    apply_table(tree, every_gate("sm_89", shipped=read_gates(tree, "sm_89")))
    apply_table(tree, every_gate("sm_90", shipped=read_gates(tree, "sm_90")))
    ada, hopper = read_gates(tree, "sm_89"), read_gates(tree, "sm_90")
    rules = [
        changed("mmq_few_min_batch", "Q6_K", 2, 0),
        changed("moe_mmvq_max_batch", "Q4_K", 4, 5),
        changed("mmvq_prefetch", "Q2_K", False, True),
        changed("mmvq_nwarps", "Q4_K", 1, 2, batch=(1, 1), rows=(8192, None)),
    ]
    newer = cuda_table(rules, shipped=hopper)
    apply_table(tree, newer)
    assert values(read_gates(tree, "sm_90"), hopper) == values(newer.settings, hopper)
    assert read_gates(tree, "sm_89") == ada
    assert tree.read(MMVQ).count("ggml_cuda_has_arch(GGML_CUDA_CC_HOPPER)") == 1


@pytest.mark.matrix
def test_the_packaged_h100_patch_applies_to_the_pinned_release_and_agrees_with_its_table(tmp_path):
    tree = copy_of(PINNED, tmp_path)
    before, diff = read_gates(tree, "sm_90"), tuner.export(["h100"], format="patch", source=tmp_path)
    apply(tree, diff)
    table = with_every_gate(tuner.load_table("h100"))
    assert values(read_gates(tree, "sm_90"), before) == values(table.settings, before)
    assert b"Affected but not measured: NVIDIA H200" in diff


@pytest.mark.matrix
def test_a_checkout_with_windows_line_ends_is_patched_in_them(tmp_path):
    tree = copy_of(PINNED, tmp_path)
    for path in (MMVQ, FEW, MAIN):
        (tmp_path / path).write_bytes((tmp_path / path).read_bytes().replace(b"\n", b"\r\n"))
    apply(tree, tuner.export(["h100"], format="patch", source=tmp_path))
    patched = (tmp_path / MMVQ).read_bytes()
    assert b"mmvq_make_block" in patched
    assert patched.count(b"\n") == patched.count(b"\r\n")


def test_a_table_of_other_kernels_needs_force(tmp_path):
    tree = copy_of("0.3.36", tmp_path)
    with pytest.raises(InputError, match="tuned on other kernels"):
        tuner.export(["h100"], format="patch", source=tmp_path)
    apply(tree, tuner.export(["h100"], format="patch", source=tmp_path, force=True))
    assert "tuned on H100" in tree.read(MMVQ)


@pytest.mark.parametrize(
    ("path", "old", "site"),
    [
        (MMVQ, "bool ggml_cuda_should_use_mmvq(", "ggml_cuda_should_use_mmvq"),
        (MMVQ, "constexpr int rows_per_cuda_block = ", "mul_mat_vec_q"),
        (FEW, "static int ggml_cuda_mmq_few_min_ncols(", "ggml_cuda_mmq_few_min_ncols"),
        (MAIN, "ggml_cuda_should_use_topk_moe(", "ggml_cuda_try_fuse"),
    ],
)
def test_a_site_that_is_not_recognised_is_named(tmp_path, path, old, site):
    tree = copy_of(PINNED, tmp_path)
    (tmp_path / path).write_text(tree.read(path).replace(old, "static int something_else("))
    with pytest.raises(SiteError, match=f"gate site {site} "):
        patched_files(tree, [every_gate()])


def test_a_patch_that_would_not_state_its_table_is_caught():
    tree, table = release_tree(PINNED, print), every_gate()
    short = patched_files(tree, [replace(table, rules=table.rules[1:])])
    with pytest.raises(GatetuneError, match="would not give mmvq_max_batch = 3 for Q2_K"):
        confirm_states(table, read_gates(tree, "sm_90", short))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (changed("mmvq_max_batch", "Q4_K: f(); case 99", 3, 8), "for 'Q4_K: f"),
        (changed("mmvq_max_batch", "Q4_K", "f()", 8), "of 'f"),
        (changed("mmvq_prefetch", "Q4_K", 1, False), "of 1"),
        (changed("mmvq_max_batch", "Q4_K", 3, 8, rows=(1, 2)), "for rows 1-2"),
        (changed("mmvq_nwarps", "Q4_K", 2, 4), "for every batch"),
        (changed("mmvq_nwarps", "Q4_K", 2, 4, batch=(1, 1 << 30)), "for batch 1-"),
    ],
)
def test_a_rule_that_the_source_could_not_state_is_not_written_into_it(rule, message):
    with pytest.raises(InputError, match=f"CUDA backend has no {rule.gate} {message}"):
        patched_files(release_tree(PINNED, print), [cuda_table([rule])])


def test_a_rule_for_a_gate_that_cannot_be_written_is_refused_and_not_left_out():
    table = cuda_table([changed("mmvq_max_batch", "Q4_K", 3, 8), changed("some_later_gate", "Q4_K", 64, 0)])
    with pytest.raises(InputError, match="changes 'some_later_gate', which this gatetune cannot write"):
        patched_files(release_tree(PINNED, print), [table])


def test_odd_names_stay_in_comments_and_add_nothing_to_the_diff(tmp_path):
    tree, planted = copy_of(PINNED, tmp_path), "\n--- /dev/null\n+++ b/planted\n@@ -0,0 +1 @@\n+x\n"
    table = replace(every_gate(device=ODD + planted), revision=planted, date="\ud800")
    diff = patch([Found(table, "", None)], lambda: tree, True, Listener())
    apply(tree, diff)
    assert not (tmp_path / "planted").exists() and b"\x1b" not in diff
    original, plain = release_tree(PINNED, print), every_gate()
    for path, text in patched_files(original, [plain]).items():
        assert code_only(tree.read(path)).split() == code_only(text).split()
