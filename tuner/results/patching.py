"""Export tables as a patch for a llama.cpp source tree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernels.adreno import patch as adreno_patch
from kernels.adreno import sites as adreno_sites
from kernels.adreno.build_commands import build_commands
from kernels.llama.building import builds, toolkit
from kernels.llama.sites import defaults, lookup
from kernels.llama.sites.patch import confirm_states, patched_files, unified_diff
from kernels.llama.source import Tree, open_tree
from reports.text import counted, printable
from search_spaces.catalog.profiles import adreno_generation, llama_opencl_space, unmeasured_cards
from search_spaces.errors import GatetuneError, InputError
from search_spaces.records.table import Table
from tuner.deciding.by_type import gates_that_some_lack
from tuner.progress import Listener
from tuner.results.cards import Cards, by_architecture
from tuner.results.lookup import Found
from tuner.results.selecting import ALL, Selection

_OPENCL = "ggml/src/ggml-opencl"
_OR_FORCE = ", or pass --force and then verify"


def patch(
    found: Sequence[Found], get_tree: Callable[[], Tree], force: bool, listener: Listener, selection: Selection = ALL
) -> bytes:
    """Return one patch for the CUDA cards and Adrenos among the tables. The tree is opened only if there are any."""
    tables = [cards.part(selection, listener) for cards in patchable(found, listener)]
    tree = get_tree()
    files = checked_files(tree, tables, force, listener)
    summaries = [printable(_summary(table)) for table in tables if table.changed]
    for summary in summaries:
        listener.say(summary)
    return "\n".join([*summaries, "", unified_diff(tree, files)]).encode("utf-8", "surrogateescape")


def patchable(found: Sequence[Found], listener: Listener) -> list[Cards]:
    """Return the results that can be written into llama.cpp: those of each CUDA architecture, then each Adreno's."""
    # An import may not know its card's architecture, which the patched code must test for.
    cuda = [each for each in found if each.table.backend == "llama-cuda" and each.table.arch.startswith("sm_")]
    adrenos = [each for each in found if _can_patch_opencl(each.table)]
    others = [each.table for each in found if each not in cuda and each not in adrenos]
    if not cuda and not adrenos:
        if others[0].origin == "imported":
            raise InputError(
                f"a patch needs mmvq and mmq results of a known architecture, which {others[0].device} lacks; "
                "import those with a profile for --device, or export a header"
            )
        remedy = "export it with --format env" if others[0].switches else "export it as a header"
        raise InputError(
            f"{others[0].device} was tuned on the {others[0].kernels} kernels, which say nothing about "
            f"llama.cpp's source; {remedy}, or tune a CUDA card or an Adreno"
        )
    for table in others:
        listener.say(f"Leaving out {table.device}: its table is for the {table.kernels} kernels")
    groups = by_architecture(cuda)
    for cards in (cards for cards in groups if cards.found[1:]):
        for gate in gates_that_some_lack(cards.stored_runs):
            listener.say(f"Skipping {gate}: {cards.table.skipped[gate]}")
    return [*groups, *(Cards([each]) for each in adrenos)]


def checked_files(tree: Tree, tables: Sequence[Table], force: bool, listener: Listener) -> dict[str, str]:
    """Return the files that the tables change, after checking that they were tuned on this tree's kernels."""
    cuda, opencl = _by_backend(tables)
    if len({table.device for table in opencl}) < len(opencl):
        raise InputError("a device has tables for two drivers, which a patch cannot tell apart; name one as DEVICE@RUN")
    files = edited_files(tree, cuda)
    for table in cuda:
        if not force:
            require_same_kernels(table, tree, _OR_FORCE)
        _say_skipped(table, lookup.absent_gates(tree), listener)
        if files and toolkit.find_program("c++"):
            confirm_states(table, defaults.read_gates(tree, table.arch, files))
    for table in opencl:
        _check_opencl(table, tree, force, listener)
    files |= edited_files(tree, opencl)
    if not files:
        raise GatetuneError("there is nothing to patch: no rule differs from this tree; `gatetune report` says why")
    return files


def edited_files(tree: Tree, tables: Sequence[Table], *, has_fixes: bool = True) -> dict[str, str]:
    """Return the new text of each file that the tables change."""
    cuda, opencl = _by_backend(tables)
    known = llama_opencl_space("").by_name
    opencl = [replace(table, rules=tuple(rule for rule in table.rules if rule.gate in known)) for table in opencl]
    return (patched_files(tree, cuda, has_fixes=has_fixes) if cuda else {}) | (
        adreno_patch.patched_files(tree, opencl) if opencl else {}
    )


def _by_backend(tables: Sequence[Table]) -> tuple[list[Table], list[Table]]:
    cuda = [table for table in tables if table.backend == "llama-cuda"]
    return cuda, [table for table in tables if table.backend != "llama-cuda"]


def _can_patch_opencl(table: Table) -> bool:
    return table.is_real_opencl or (table.backend == "llama-bench" and adreno_generation(table.device) is not None)


def tuning_patch(source: Path | None, listener: Listener) -> bytes:
    """Return the patch that lets a variable set the OpenCL split-K factor, and say how to build the tree."""
    tree = open_tree(source, listener.say)
    diff = unified_diff(tree, adreno_patch.tuning_files(tree))
    if not diff:
        raise InputError("this llama.cpp has no split-K, or already has the patch; use --source to name another")
    for system, command in build_commands(tree).items():
        listener.say(f"The tree's own steps for {system}; apply the patch before cmake:")
        for line in command.splitlines():
            listener.say(f"    {line}")
    return diff.encode("utf-8", "surrogateescape")


def _check_opencl(table: Table, tree: Tree, force: bool, listener: Listener) -> None:
    # A whole-model run timed a binary, so only the commit that the binary reported identifies its source.
    is_same = tree.revision[:7] == table.revision[:7] if table.switches else tree.digest(_OPENCL) == table.digest
    if not is_same and not force:
        raise _other_kernels(table, tree, _OR_FORCE)
    known = llama_opencl_space("").by_name
    unknown = {gate.name: "only --format env sets it" for gate in table.gates if gate.name not in known}
    _say_skipped(table, adreno_sites.absent_gates(tree) | unknown, listener)
    for (gate, weight_type), why in adreno_sites.absent_types(tree).items():
        if any((rule.gate, rule.type) == (gate, weight_type) for rule in table.changed):
            listener.say(f"Skipping {gate} for {weight_type}: {why}")


def _say_skipped(table: Table, absent: dict[str, str], listener: Listener) -> None:
    for gate in sorted(absent.keys() & {rule.gate for rule in table.changed}):
        listener.say(f"Skipping {gate}: {absent[gate]}")


def require_same_kernels(table: Table, tree: Tree, other_remedy: str = "") -> None:
    """Raise an error unless the tree has the CUDA kernels that the table was tuned on."""
    if table.digest != builds.kernel_digest(tree):
        raise _other_kernels(table, tree, other_remedy)


def _other_kernels(table: Table, tree: Tree, other_remedy: str) -> InputError:
    if table.origin == "imported":
        return InputError(f"{table.device}'s results were imported, so their source is unknown; tune it{other_remedy}")
    return InputError(
        f"{table.device} was tuned on other kernels (llama.cpp {table.revision}) than this tree's ({tree.revision}, "
        f"with any edits or applied patch); use --source to name that tree or to tune this one{other_remedy}"
    )


def _summary(table: Table) -> str:
    """Describe a table for the top of the patch. The fixed first words keep `git apply` from reading it as a diff."""
    verified = sum(rule.verified for rule in table.changed)
    others = [*unmeasured_cards(table.arch, table.device), f"any other {table.arch} card"]
    unmeasured = ", ".join(others) if table.backend == "llama-cuda" else "this device under any other driver"
    return (
        f"Gates for {table.arch} from {table.device}, llama.cpp {table.revision}, {table.date}: "
        f"{counted(verified, 'rule')} verified, {len(table.changed) - verified} kernel-only. "
        f"Affected but not measured: {unmeasured}."
    )
