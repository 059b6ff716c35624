"""What is here and what is missing, with the command that installs it."""

import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Literal, NamedTuple

from db.connect import describe
from db.store import Store
from kernels.devices import survey
from kernels.folders import cache_folder
from kernels.llama.source import PACKAGE, PINNED
from kernels.llama.toolkit import INSTALL_BUILD_EXTRA, REMEDIES, find_cuda_file, find_program
from search_spaces.errors import GatetuneError

OUR_PACKAGES = ("tuner", "kernels", "search_spaces", "db", "reports")


class Finding(NamedTuple):
    """What is `missing` limits what can be tuned; a `fault` stops gatetune from working."""

    subject: str
    state: Literal["ok", "missing", "fault"]
    detail: str


def examine(db: str | Path | None) -> Iterator[Finding]:
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _name_clashes()

    found = survey()
    for device in found.devices:
        yield Finding(device.address, "ok", f"{device.name}, driver {device.driver}")
    for api, why in found.missing.items():
        yield Finding(api, "missing" if found.devices else "fault", why)

    for program, remedy in REMEDIES.items():
        path = find_program(program)
        yield Finding(program, "ok", path) if path else Finding(program, "missing", f"to build llama.cpp, {remedy}")
    for header in ("cublas_v2.h", "nvml.h"):
        file = find_cuda_file(f"include/{header}")
        remedy = f"to build llama.cpp, {INSTALL_BUILD_EXTRA}"
        yield Finding(header, "ok", str(file)) if file else Finding(header, "missing", remedy)

    try:
        cache = cache_folder()
        yield Finding("cache", "ok", f"{cache}, {shutil.disk_usage(cache).free >> 30} GiB free")
        here = (cache / "sources" / f"llama.cpp-{PINNED}").exists()
        yield Finding("llama.cpp", "ok", f"{PACKAGE} {PINNED}, {'in the cache' if here else 'downloaded on first use'}")
    except OSError as error:
        yield Finding("cache", "fault", f"{error}; set GATETUNE_CACHE to a folder that you can write")
    try:
        with Store(db, create=False) as store:
            yield Finding("database", "ok", f"{describe(store.url)}, {len(store.runs())} runs")
    except GatetuneError as error:
        yield Finding("database", "fault", str(error))


def _name_clashes() -> Finding:
    owners = packages_distributions()
    for package in OUR_PACKAGES:
        if others := sorted(set(owners.get(package, ())) - {"gatetune"}):
            remedy = "install gatetune in an environment of its own: `python3 -m venv .venv && .venv/bin/pip install .`"
            return Finding("packages", "fault", f"{others[0]} also installs a package called {package}; {remedy}")
    return Finding("packages", "ok", "no other distribution uses gatetune's package names")
