"""What the Python API takes for a list."""

from collections.abc import Iterable
from os import PathLike
from typing import TypeVar, cast

_T = TypeVar("_T")


def listed(values: _T | Iterable[_T]) -> list[_T]:
    """One name or path stands for a list of it."""
    return cast("list[_T]", [values] if isinstance(values, str | PathLike) else list(cast("Iterable[_T]", values)))
