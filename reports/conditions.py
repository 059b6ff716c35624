"""Describe the conditions under which a table was measured."""

from reports.text import counted, joined
from search_spaces.records.table import Table

# The label and unit of each value that a bench measures on a device or reads from it.
_HARDWARE = {
    "bandwidth_gb_s": ("copy bandwidth", "GB/s"),
    "memory_mib": ("memory", "MiB"),
    "cache_mib": ("cache", "MiB"),
    "launch_us": ("launch cost", "us"),
    "python_us": ("Python per launch", "us"),
}
LABELS = _HARDWARE | {
    "sm_clock_mhz": ("SM clock", "MHz"),
    "memory_clock_mhz": ("memory clock", "MHz"),
    "temperature_c": ("temperature", "C"),
    "power_limit_w": ("power limit", "W"),
    "gpu_cap_mhz": ("GPU clock cap", "MHz"),
    "cpu_cap_mhz": ("CPU clock cap", "MHz"),
    "rounds_set_aside": ("rounds discarded", ""),
}
_SEARCH = ("effort", "samples", "checks", "rounds_set_aside")


def label_and_unit(condition: str) -> tuple[str, str]:
    return LABELS.get(condition, (condition.replace("_", " "), ""))


def describe_origin(origin: str) -> str:
    return "default" if origin == "shipped" else origin


def describe_conditions(table: Table, source: str = "") -> dict[str, str]:
    """Return short lines by title. `source` says where the table was read from."""
    known = table.conditions
    lines = {
        "Kernels": [joined(" ", table.kernels, table.revision), table.compiler],
        "Origin": [joined(" ", describe_origin(table.origin), table.date), source and f"from {source}"],
        "Hardware": [],
        "While timing": [],
        "Measured": [f"{known['effort']} search"] if "effort" in known else [],
    }
    for name in (name for name in LABELS | known if name in known and name not in _SEARCH):
        label, unit = label_and_unit(name)
        text = joined(" ", "" if name in ("temperature_c", "thermal") else label, str(known[name]), unit)
        lines["Hardware" if name in _HARDWARE else "While timing"].append(text)
    lines["Measured"] += [counted(known[f"{noun}s"], noun) for noun in ("sample", "check") if known.get(f"{noun}s")]
    if discarded := known.get("rounds_set_aside"):
        lines["Measured"].append(f"{counted(discarded, 'round')} discarded for drift")
    if table.noise_floor is not None:
        lines["Noise floor"] = [f"{table.noise_floor:.2%}, the difference between two timings of the default"]
    return {title: joined(", ", *parts) for title, parts in lines.items() if any(parts)}
