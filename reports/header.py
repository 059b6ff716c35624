"""Tables as one header for C11, C++17 and CUDA device code."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from reports.summary import is_quantized
from reports.text import c_name, c_string, in_c_comment
from search_spaces.errors import InputError
from search_spaces.profiles import short_name
from search_spaces.space import AXES, Axis, Gate, Setting, c_condition, holds
from search_spaces.table import Table
from search_spaces.weight_types import WEIGHT_TYPES, in_ggml_order
from search_spaces.work import Case, Value, show

_PREAMBLE = """\
#ifndef GATETUNE_GATES_H
#define GATETUNE_GATES_H

#include <stdbool.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define GATETUNE_FN static constexpr inline __host__ __device__
#elif defined(__cplusplus)
#define GATETUNE_FN static constexpr inline
#else
#define GATETUNE_FN static inline
#endif
"""
_SAME_TEXT = """\
GATETUNE_FN bool gatetune_same_text(const char * a, const char * b) {
    while (*a && *a == *b) {
        ++a;
        ++b;
    }
    return *a == *b;
}
"""
# The numbers of types that ggml does not have start here.
_OTHER_TYPES = 1000


def header(tables: Sequence[Table]) -> str:
    tables = sorted(tables, key=lambda table: (table.kernels != "llama.cpp", table.device, table.driver))
    devices = dict(zip(_unique(c_name(short_name(table.device)) for table in tables), tables, strict=True))
    gates: dict[str, list[Gate]] = {}
    for gate in (gate for table in tables for gate in table.gates):
        gates.setdefault(gate.name, []).append(gate)
    parts = [_opening(tables), _PREAMBLE, _enum("gatetune_device", ["GATETUNE_UNKNOWN_DEVICE", *devices])]
    parts += [_types(tables), _SAME_TEXT, _arch_lookup(devices), _name_lookup(devices)]
    parts += [_gate_function(declared, devices) for declared in gates.values()]
    return "\n".join([*parts, "#endif /* GATETUNE_GATES_H */\n"])


def _unique(names: Iterable[str]) -> list[str]:
    taken = {"UNKNOWN_DEVICE", "FN", "GATES_H", *WEIGHT_TYPES}
    result = []
    for name in names:
        free = next(each for n in range(1, len(taken) + 2) if (each := name if n == 1 else f"{name}_{n}") not in taken)
        taken.add(free)
        result.append(f"GATETUNE_{free}")
    return result


def _opening(tables: Sequence[Table]) -> str:
    lines = ["Gates written by gatetune. A table holds only for the kernels that it names.", ""]
    for table in tables:
        changed = table.changed
        verified = f"{sum(rule.verified for rule in changed)} of {len(changed)} changed rules verified on whole models"
        lines += [
            f"{table.device} ({table.arch})",
            f"    kernels {table.kernels}, revision {table.revision or 'unknown'}",
            f"    {table.origin} {table.date}".rstrip() + (f"; {verified}" if changed and table.is_llama else ""),
        ]
    return "/*\n" + "".join(f" * {in_c_comment(line)}".rstrip() + "\n" for line in lines) + " */\n"


def _enum(name: str, members: Iterable[str]) -> str:
    return f"enum {name} {{\n" + "".join(f"    {member},\n" for member in members) + "};\n"


def _types(tables: Sequence[Table]) -> str:
    settings = (each for table in tables for each in (*table.rules, *table.shipped, *table.generic))
    named = in_ggml_order(each.type for each in settings if each.type)
    others = [name for name in named if name not in WEIGHT_TYPES]
    numbers = {name: block.number for name, block in WEIGHT_TYPES.items()}
    numbers |= {name: _OTHER_TYPES + index for index, name in enumerate(others)}
    # Kernels with no quantized type have no use for ggml's list.
    is_ggml = not named or any(table.is_llama for table in tables) or any(map(is_quantized, named))
    members = (f"GATETUNE_{c_name(name)} = {numbers[name]}" for name in (numbers if is_ggml else named))
    return "/* Numbered as in ggml. */\n" * is_ggml + _enum("gatetune_type", members)


def _arch_lookup(devices: dict[str, Table]) -> str:
    by_arch: dict[int, list[str]] = {}
    for name, table in devices.items():
        if arch := re.fullmatch(r"sm_(\d{2,3})", table.arch):
            by_arch.setdefault(int(arch[1]) * 10, []).append(name)
    cases = "".join(
        f"        case {cc}: return {names[0]};\n" for cc, names in sorted(by_arch.items()) if len(names) == 1
    )
    return (
        "/* By compute capability as in __CUDA_ARCH__, such as 900. One that two devices here share is unknown. */\n"
        "GATETUNE_FN enum gatetune_device gatetune_device_from_arch(int arch) {\n"
        f"    switch (arch) {{\n{cases}        default: return GATETUNE_UNKNOWN_DEVICE;\n    }}\n}}\n"
    )


def _name_lookup(devices: dict[str, Table]) -> str:
    tests = "".join(
        f"    if (gatetune_same_text(name, {c_string(table.device)})) return {name};\n"
        for name, table in devices.items()
    )
    return (
        "/* By the name that the driver reports. */\n"
        "GATETUNE_FN enum gatetune_device gatetune_device_from_name(const char * name) {\n"
        f"    if (!name) return GATETUNE_UNKNOWN_DEVICE;\n{tests}    return GATETUNE_UNKNOWN_DEVICE;\n}}\n"
    )


def _gate_function(declared: Sequence[Gate], devices: dict[str, Table]) -> str:
    gate = declared[0]
    if not re.fullmatch(r"[A-Za-z_]\w*", gate.name, re.ASCII):
        raise InputError(f"the gate name {gate.name!r} is no C identifier; export this table as json")
    if len({type(value) for each in declared for value in each.values}) > 1:
        raise InputError(f"these tables give {gate.name} values of different kinds; export one device at a time")
    axes = [axis for axis in AXES if any(axis in each.axes for each in declared)]
    tables = {name: table for name, table in devices.items() if any(each.name == gate.name for each in table.gates)}
    generic = _of_gate(next(iter(tables.values())).generic, gate)

    text, returns = "", "bool" if isinstance(gate.values[0], bool) else "int"
    if isinstance(gate.values[0], str):
        returns = f"enum gatetune_{gate.name}_value"
        members = dict.fromkeys(_literal(gate, value) for each in declared for value in each.values)
        text = _enum(f"gatetune_{gate.name}_value", members) + "\n"
    text += f"/* {in_c_comment(gate.about)} */\n" if gate.about else ""
    text += f"GATETUNE_FN {returns} gatetune_{gate.name}(enum gatetune_device device, int type"
    text += "".join(f", int {axis}" for axis in axes) + ") {\n"

    body = []
    for name, table in tables.items():
        own = _needed(_of_gate(table.settings, gate), generic, axes)
        if own:
            body += [f"if (device == {name}) {{", *_indented(_returns(gate, own)), "}"]
    body += _returns(gate, generic)
    unused = [name for name in ("device", "type", *axes) if not re.search(rf"\b{name}\b", "\n".join(body))]
    body = [f"(void) {name};" for name in unused] + body
    return text + "".join(f"{line}\n" for line in _indented(body)) + "}\n"


def _of_gate(settings: Iterable[Setting], gate: Gate) -> list[Setting]:
    return [setting for setting in settings if setting.gate == gate.name]


def _needed(settings: list[Setting], generic: list[Setting], axes: Sequence[Axis]) -> list[Setting]:
    """The settings less each one that changes no answer, given that `generic` follows them."""
    every = settings + generic
    of_type = {
        name: [(index, each) for index, each in enumerate(every) if each.type in (None, name)]
        for name in {each.type or "" for each in every}
    }
    # For each kind of case, the settings that match it, in order. The first that is left gives the answer.
    chains = {tuple(i for i, each in of_type[at.type] if holds(each.when, at)) for at in _boundaries(every, axes)}
    dropped: set[int] = set()
    for index in reversed(range(len(settings))):
        heirs = (next((i for i in c[1:] if i not in dropped), None) for c in chains if c[:1] == (index,))
        if all(heir is not None and every[heir].value == every[index].value for heir in heirs):
            dropped.add(index)
    return [setting for index, setting in enumerate(settings) if index not in dropped]


def _boundaries(settings: Sequence[Setting], axes: Sequence[Axis]) -> Iterator[Case]:
    """A case on each side of every limit in the settings, for each type that they name and for one that they don't."""
    for name in {setting.type or "" for setting in settings}:
        spans = [setting.when for setting in settings if setting.type in (None, name)]
        edges = [
            {1, *(end + step for when in spans for end in when.get(axis, ()) if end is not None for step in (-1, 0, 1))}
            for axis in axes
        ]
        for point in product(*edges):
            at = dict(zip(axes, point, strict=True))
            yield Case("", name, at.get("rows", 0), at.get("cols", 0), at.get("batch", 1), at.get("experts", 0))


def _returns(gate: Gate, settings: Sequence[Setting]) -> list[str]:
    """Statements that return the first matching setting's value, with a switch for each run of typed ones."""
    lines: list[str] = []
    typed: dict[str, list[Setting]] = {}

    def close_switch() -> None:
        cases = []
        for name in in_ggml_order(typed):
            statements = _statements(gate, typed[name])
            label = f"case GATETUNE_{c_name(name)}:"
            if len(statements) == 1 and not typed[name][0].when:
                cases.append(f"{label} {statements[0]}")
            else:
                cases += [label, *_indented(statements + ["break;"] * all(each.when for each in typed[name]))]
        lines.extend(["switch (type) {", *_indented(cases), "}"] if cases else [])
        typed.clear()

    for setting in settings:
        if setting.type:
            typed.setdefault(setting.type, []).append(setting)
        else:
            close_switch()
            lines += _statements(gate, [setting])
    close_switch()
    return lines


def _statements(gate: Gate, settings: Sequence[Setting]) -> list[str]:
    lines = []
    for setting in settings:
        test = c_condition(setting.when)
        lines.append(f"{f'if ({test}) ' if test else ''}return {_literal(gate, setting.value)};")
        if not test:
            break
    return lines


def _literal(gate: Gate, value: Value) -> str:
    return f"GATETUNE_{c_name(gate.name)}_{c_name(value)}" if isinstance(value, str) else show(value)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
