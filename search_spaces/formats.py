"""Our dataclasses to and from plain data, with a one-line error for whatever does not fit."""

import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from search_spaces.errors import InputError

T = TypeVar("T")

PACKAGE = Path(__file__).parent
MAX_TOML_BYTES = 4 << 20


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_data(value: object) -> Any:
    return _adapter(type(value)).dump_python(value, mode="json")


def from_data(kind: type[T], data: object, origin: str, remedy: str = "correct it") -> T:
    try:
        value: T = _adapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"]) or "top level"
        raise InputError(f"{origin}: {key}: {first['msg']}; {remedy}") from None
    return value


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} is over {MAX_TOML_BYTES >> 20} MiB; name the TOML file itself")
        raw = path.read_bytes()
        return tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}; correct it") from None


@cache
def packaged(kind: Any, name: str) -> Any:
    """One of this package's TOML files, as `kind`."""
    return from_data(kind, read_toml(PACKAGE / name), name)
