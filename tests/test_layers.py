import ast
from pathlib import Path

import pytest

import tuner

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "search_spaces": set(),
    "kernels": {"search_spaces"},
    "db": {"search_spaces"},
    "reports": {"search_spaces"},
    "tuner": {"search_spaces", "kernels", "db", "reports"},
}


def imported_by(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_down_only(package):
    assert set(imported_by(package)) & {*MAY_IMPORT, "tests", "benchmarks"} - {package} == MAY_IMPORT[package]


def test_every_public_name_loads():
    assert all(getattr(tuner, name).__name__ == name for name in tuner.__all__)
