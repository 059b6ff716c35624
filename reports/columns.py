"""A grid with a column for each device, which continues below when the terminal is too narrow for all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

from reports.terminal import plain

_GAP = 2


@dataclass(frozen=True)
class Columns:
    """The first row holds the titles. Each part repeats the first `labels` columns. `marked` rows are coloured."""

    rows: Sequence[Sequence[str]]
    labels: int
    marked: frozenset[int] = frozenset()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        widths = [max(map(cell_len, column)) for column in zip(*self.rows, strict=True)]
        labels = [index for index in range(self.labels) if widths[index]]
        parts = [list(labels)]
        for index in range(self.labels, len(widths)):
            needed = sum(widths[each] + _GAP for each in parts[-1]) + widths[index]
            if needed > options.max_width and parts[-1] != labels:
                parts.append(list(labels))
            parts[-1].append(index)
        for part in parts:
            lines = ["".join(_padded(row[index], widths[index] + _GAP) for index in part).rstrip() for row in self.rows]
            rule = "-" * min(sum(widths[index] + _GAP for index in part) - _GAP, options.max_width)
            body = (plain(line, "yellow" if n in self.marked else "") for n, line in enumerate(lines) if n)
            yield Text("\n").join([*[Text()] * (part is not parts[0]), plain(lines[0]), plain(rule, "dim"), *body])


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
