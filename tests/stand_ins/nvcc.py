"""What the tests that build with the real nvcc have in common."""

import pytest

from kernels.llama.building.toolkit import find_program

needs_nvcc = pytest.mark.skipif(not find_program("nvcc"), reason="needs nvcc")


def without_device_code(monkeypatch):
    """Instantiate every template, but generate no kernel's code, which is most of a build's time."""
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--fdevice-syntax-only -O0")
