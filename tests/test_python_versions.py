"""Code that works on Python 3.11, where CI runs, and fails on a later one."""

import symtable
import sys

import pytest

from tests.test_layers import ROOT, source_files

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 12), reason="later Pythons give a comprehension no scope")


def comprehensions(scope):
    for child in scope.get_children():
        if child.get_name() in ("listcomp", "setcomp", "dictcomp"):
            yield child
            yield from comprehensions(child)


def hidden_outer_variables(scope):
    """Yield each comprehension variable whose function also uses an enclosing function's variable of that name.

    From Python 3.12 on, a comprehension is inlined (PEP 709), and the two variables can be mistaken for each other.
    """
    if isinstance(scope, symtable.Function):
        for each in comprehensions(scope):
            yield from ((each.get_lineno(), name) for name in each.get_locals() if name in scope.get_frees())
    for child in scope.get_children():
        yield from hidden_outer_variables(child)


def scan(source):
    return list(hidden_outer_variables(symtable.symtable(source, "source", "exec")))


def test_no_comprehension_hides_a_variable_of_an_enclosing_function():
    found = {str(path.relative_to(ROOT)): scan(path.read_text()) for path in source_files(ROOT)}
    assert {path: names for path, names in found.items() if names} == {}


def test_the_scan_finds_a_hidden_variable():
    source = """
def outer(size):
    def inner():
        sizes = (size + step for step in (1, 2))
        return [tuple(size for _ in range(2)) for size in sizes]
"""
    assert scan(source) == [(5, "size")]
