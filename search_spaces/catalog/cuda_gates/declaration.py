"""The declaration of a CUDA gate: its values, its defaults, its place in the source and its visible effect."""

from dataclasses import dataclass, field, fields

from search_spaces.catalog.cuda_gates.sites import Site
from search_spaces.space import Gate, When
from search_spaces.work import Value

# In a gate's `types`, this stands for every quantized type that the source supports.
QUANTIZED = "quantized"


@dataclass(frozen=True)
class Default:
    """A gate's value in the pinned release. The first that matches a case holds.

    A tune reads its defaults from the source that it builds, so these serve only devices that were not tuned.
    `types` and the architectures `on` are separated by spaces, and stand for all when empty.
    """

    value: Value
    types: str = ""
    on: str = ""
    when: When = field(default_factory=dict)
    # The value that the source takes instead for some column counts.
    by_cols: Value | None = None


@dataclass(frozen=True)
class Cutoff:
    """The gate decides which batches of these ops launch a kernel of the family."""

    family: str
    ops: tuple[str, ...]
    # The kernel is compiled for no larger batch than the default value, so the gate can only fall.
    only_falls: bool = False
    # Batches above 8 that are timed too, for the types whose default sends them to this family.
    larger_batches: tuple[int, ...] = ()
    # The batches among which the crossover to the next family is found by bisection.
    bisected: tuple[int, ...] = ()


@dataclass(frozen=True)
class HasKernel:
    """The gate is true if a launched kernel's name matches the pattern. `word` then appears in reports."""

    pattern: str
    word: str


@dataclass(frozen=True)
class LacksKernel:
    """The gate is true if no launched kernel's name matches the pattern. `word` then appears in reports."""

    pattern: str
    word: str


@dataclass(frozen=True)
class WarpsOf:
    """The gate's value is the number of warps in a block of the kernel."""

    kernel: str


@dataclass(frozen=True)
class RowsOf:
    """The gate's value is the matrix's rows divided by the kernel's blocks."""

    kernel: str


@dataclass(frozen=True)
class FlippedCopy:
    """The gate differs from its default if the kernel is the copy that was compiled with the opposite value."""

    kernel: str
    word: str


@dataclass(frozen=True)
class KernelOf:
    """The gate's value is the first whose pattern a launched kernel's name matches. Its word appears in reports."""

    patterns: dict[Value, str]
    words: dict[Value, str] = field(default_factory=dict)


Effect = Cutoff | HasKernel | LacksKernel | WarpsOf | RowsOf | FlippedCopy | KernelOf


@dataclass(frozen=True)
class Marker:
    """A release has the gate only if the site's file holds this text. `otherwise` is the reason for skipping it."""

    text: str
    otherwise: str


@dataclass(frozen=True, kw_only=True)
class CudaGate(Gate):
    """A gate with all that is needed to instrument it, read its default, confirm its effect and patch it."""

    site: Site
    shown_by: Effect
    defaults: tuple[Default, ...]
    types: tuple[str, ...] = (QUANTIZED,)
    only_with: Marker | None = None
    # The oldest architecture that has the gate, such as 80 for sm_80.
    from_arch: int = 0
    # On the first gate of a group: the tuples of values to try, and those that `--all-variants` must leave out.
    group_values: tuple[tuple[Value, ...], ...] = ()
    impossible_values: tuple[tuple[Value, ...], ...] = ()

    def as_stored(self) -> Gate:
        """The part that searching and deciding need, and that runs and tables store."""
        return Gate(**{each.name: getattr(self, each.name) for each in fields(Gate)})
