"""Run each page's commands in order. Stored results and stand-ins replace the steps that need hardware."""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tuner
from db import bundle
from db.store import Store
from kernels.llama.source import PINNED, release_tree
from tests.docs.pages import PAGES, ROOT, blocks, command_lines
from tests.stand_ins.remote import llama_bench, phone
from tests.stand_ins.scripted import cuda_like_run

RUNS_HERE = re.compile(
    r"git |python |gatetune (?!tune|verify|build|optimize|doctor --device|.*://)|gatetune tune --kernels builtin"
)
H100 = bundle.MEASURED / "h100.bundle"


def a_checkout(home):
    shutil.copytree(release_tree(PINNED, print).root, home / "llama.cpp")
    for command in ("init -q", "config user.name Tester", "config user.email t@example.org", "add .", "commit -qm all"):
        subprocess.run(["git", *command.split()], cwd=home / "llama.cpp", check=True)


def a_tuned_card(home, request):
    with Store() as store:
        store.add_stored_run("packaged", bundle.read_stored_run(H100), bundle.read_table(H100))


def a_tuned_card_and_a_checkout(home, request):
    pytest.importorskip("git", reason="llama.cpp's comparison script needs GitPython")
    pytest.importorskip("tabulate")
    a_tuned_card(home, request)
    a_checkout(home)


def a_tuned_card_in_postgresql(home, request):
    request.getfixturevalue("monkeypatch").setenv("GATETUNE_DB", request.getfixturevalue("postgres_url"))
    a_tuned_card(home, request)


def two_runs_of_a_card(home, request):
    a_tuned_card(home, request)
    with Store() as store:
        store.add_stored_run("scripted", *cuda_like_run())


def a_tuned_phone_and_a_checkout(home, request):
    phone(home, request.getfixturevalue("monkeypatch"))
    program = llama_bench(home, ["Q4K_GEMV_SPLITK"], {"Q4K_GEMV_SPLITK=1": 1.1})
    tuner.tune("adreno-840", llama_bench=program, quick=True)
    a_checkout(home)


def llama_bench_output(home, request):
    for variant in ("mmvq", "mmq"):
        (home / f"{variant}.json").write_bytes(
            lzma.decompress((ROOT / "tests/fixtures/h100-llama-bench.json.xz").read_bytes())
        )


GIVEN = {
    "docs/adreno.md": a_tuned_phone_and_a_checkout,
    "docs/compare.md": two_runs_of_a_card,
    "docs/fleet.md": a_tuned_card_in_postgresql,
    "docs/import.md": llama_bench_output,
    "docs/new-card.md": a_tuned_card_and_a_checkout,
}
WITH_TESTS_OF_THEIR_OWN = ("docs/own-kernels.md", "docs/architecture.md")


def runnable(page):
    return [line for line in command_lines(page) if RUNS_HERE.match(line)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.slow if page == "README.md" else pytest.mark.matrix)
        for page in PAGES
        if page not in WITH_TESTS_OF_THEIR_OWN and runnable(page)
    ],
)
def test_every_command_that_needs_no_hardware_succeeds(page, gatetune, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    GIVEN.get(page, a_tuned_card)(tmp_path, request)
    env = os.environ | {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in runnable(page):
        program, *arguments = (re.sub("^~", str(tmp_path), word) for word in shlex.split(line))
        if program != "gatetune":
            subprocess.run(line, shell=True, env=env, check=True)
        elif "-o" in arguments:
            gatetune(*arguments)
            assert Path(arguments[arguments.index("-o") + 1]).stat().st_size, line
        else:
            assert gatetune(*arguments).out, line


@pytest.mark.slow
def test_the_python_in_the_reference_runs():
    (script,) = blocks("docs/commands.md", "python")
    names = {}
    exec(script, names)
    assert names["table"].changed


def test_the_python_on_the_page_of_models_runs():
    (script,) = blocks("docs/models.md", "python")
    *statements, last = script.strip().splitlines()
    names = {}
    exec("\n".join(statements), names)
    assert "gated_delta_net" in set(eval(last, names)["op"])


def test_the_header_lines_in_the_readme_are_the_h100s():
    (shown,) = blocks("README.md", "c")
    assert shown.partition("    ...\n")[0] in tuner.export(["h100"], format="header").decode()
