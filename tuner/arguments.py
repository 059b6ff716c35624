"""What the Python API takes for a list."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import overload


@overload
def listed(values: str | Iterable[str]) -> Sequence[str]: ...
@overload
def listed(values: str | Path | Iterable[str | Path]) -> Sequence[str | Path]: ...
def listed(values: str | Path | Iterable[str | Path]) -> Sequence[str | Path]:
    """One name or path stands for a list of it."""
    return [values] if isinstance(values, str | Path) else list(values)
