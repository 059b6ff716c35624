"""Tables as a patch for a llama.cpp tree."""

from collections.abc import Callable, Sequence

from kernels.llama import sites
from kernels.llama.builds import kernel_digest
from kernels.llama.cuda_job import KERNELS
from kernels.llama.patch import confirm_states, patched_files, unified_diff
from kernels.llama.shipped import read_gates
from kernels.llama.source import Tree
from kernels.llama.toolkit import find_program
from search_spaces.errors import GatetuneError, InputError
from search_spaces.profiles import unmeasured_cards
from search_spaces.table import Table
from tuner.progress import Listener
from tuner.results import Found, by_architecture


def patch(found: Sequence[Found], open_tree: Callable[[], Tree], force: bool, listener: Listener) -> bytes:
    usable = [each for each in found if each.table.kernels == KERNELS]
    if not usable:
        raise InputError(
            f"{found[0].table.device} was tuned on the {found[0].table.kernels} kernels, which say nothing about "
            "llama.cpp's; export it as a header, or tune a CUDA card"
        )
    for each in (each for each in found if each not in usable):
        listener.say(f"Leaving out {each.table.device}: its table is for the {each.table.kernels} kernels")

    tables, tree = by_architecture(usable), open_tree()
    files = patched_files(tree, tables)
    absent = sites.absent_gates(tree)
    for table in tables:
        if not force:
            require_same_kernels(table, tree, ", or pass --force and then verify")
        for gate in sorted(absent.keys() & {rule.gate for rule in table.changed}):
            listener.say(f"Skipping {gate}: {absent[gate]}")
        if files and find_program("c++"):
            confirm_states(table, read_gates(tree, table.arch, files))
        if table.changed:
            listener.say(_summary(table))
    if not files:
        raise GatetuneError("there is nothing to patch: no rule differs from this tree; `gatetune report` says why")
    opening = "".join(f"{' '.join(_summary(table).split())}\n" for table in tables if table.changed)
    return f"{opening}\n{unified_diff(tree, files)}".encode("utf-8", "surrogateescape")


def require_same_kernels(table: Table, tree: Tree, other_remedy: str = "") -> None:
    if table.digest != kernel_digest(tree):
        raise InputError(
            f"{table.device} was tuned on other kernels (llama.cpp {table.revision}) than this tree's "
            f"({tree.revision}, with any edits or applied patch); "
            f"use --source to name that tree or to tune this one{other_remedy}"
        )


def _summary(table: Table) -> str:
    verified = sum(rule.verified for rule in table.changed)
    others = ", ".join([*unmeasured_cards(table.arch, table.device), f"any other {table.arch} card"])
    return (
        f"{table.arch} gates from {table.device}, llama.cpp {table.revision}, {table.date}: {verified} rules verified, "
        f"{len(table.changed) - verified} kernel-only. Affected but not measured: {others}."
    )
