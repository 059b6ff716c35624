"""How someone serves a model, and what `optimize` found for that."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from search_spaces.records.table import Rule


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The user's own choices, which are never tuned. One that is None was not made."""

    model: Path
    slots: int | None = None
    # The tokens of context that all slots have together, as with llama-server's `-c`.
    context: int | None = None
    kv_type: str | None = None
    draft: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [self.model, *filter(None, [self.draft])]


def is_flag(option: str) -> bool:
    """Whether a runtime option's name is a flag of llama-server. Any other is an environment variable."""
    return option.startswith("-")


class Measured(NamedTuple):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class ScenarioSpeeds:
    """One scenario's tokens per second and gains. A gain is None if the launcher changes nothing of that kind."""

    scenario: str
    before: Measured
    after: Measured
    gain: Measured | None
    from_gates: Measured | None
    from_options: Measured | None


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """What `optimize` wrote to its output folder."""

    usage: Usage
    device: str
    # The version of llama.cpp.
    build: str
    # The launcher's program, which is relative to the output folder if it is in there, and all that it is given.
    server: Path
    flags: tuple[str, ...]
    env: dict[str, str]
    # The runtime options that were changed, by flag or variable. A flag that takes no value has an empty one.
    options: dict[str, str]
    # The rules that are patched into the build.
    rules: tuple[Rule, ...]
    # It is empty if the budget was too short for the confirming rounds.
    speeds: tuple[ScenarioSpeeds, ...]
    trials: int
    rounds: int
    # How many more bytes the launcher's server takes than the shipped one, by kind of memory.
    extra_memory: dict[str, int]
    # Sentences about what was left alone, and why.
    left_alone: tuple[str, ...]
    # The time that the run took, builds aside.
    spent_s: float = field(compare=False)
