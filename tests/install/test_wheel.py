"""Test the wheel with the dependencies that are already installed."""

import sys
import tarfile
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.install.main_job import ROOT, Newcomer, build, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
EXTRAS = PROJECT["project"]["optional-dependencies"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Build the wheel from the sdist, so that a file missing from either one fails the tests."""
    folder = tmp_path_factory.mktemp("built")
    with tarfile.open(build("sdist", ROOT, folder)) as sdist:
        sdist.extractall(folder / "a source", filter="data")
    (source,) = (folder / "a source").iterdir()
    return build("wheel", source, folder)


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages_and_no_other(wheel):
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", *PACKAGES, cwd=ROOT).stdout
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {name for name in listed.splitlines() if (ROOT / name).exists()}


@pytest.mark.slow
def test_the_wheel_does_the_main_job_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site packages"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    newcomer = Newcomer(tmp_path, sys.executable, "-m", "tuner", PYTHONPATH=str(site))
    script = "import sys\nfor name in sys.argv[1:]: print(__import__(name).__file__)"
    found = run(sys.executable, "-c", script, *PACKAGES, cwd=newcomer.folder, env=newcomer.env).stdout
    assert found.splitlines() == [str(site / name / "__init__.py") for name in PACKAGES]
    newcomer.do_the_main_job()


def test_no_requirement_could_fetch_a_package_of_our_name_from_an_index():
    required = [*PROJECT["project"]["dependencies"], *(each for extra in EXTRAS.values() for each in extra)]
    assert "gatetune" not in {Requirement(each).name.lower() for each in required}


def test_no_nvml_binding_that_misreads_process_ids_can_be_installed():
    """The record of a process in 12.535.77 has a field that later drivers do not write."""
    (nvml,) = (each for each in map(Requirement, PROJECT["project"]["dependencies"]) if each.name == "nvidia-ml-py")
    assert list(nvml.specifier.filter(["12.535.77", "12.560.30"])) == ["12.560.30"]


@pytest.mark.parametrize(("whole", "part"), [("cuda", "build"), ("dev", "postgres")])
def test_an_extra_that_repeats_another_has_all_of_it(whole, part):
    assert set(EXTRAS[whole]) >= set(EXTRAS[part])
