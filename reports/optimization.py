"""The one-screen report of `optimize`, in markdown that also reads well in a terminal."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from reports.text import counted, in_markdown, joined, printable
from search_spaces.records.optimization import Measured, Optimization, is_flag

_Escape = Callable[[str], str]


def report_markdown(result: Optimization) -> str:
    return "\n\n".join(_paragraphs(result, in_markdown)) + "\n"


def report_text(result: Optimization) -> str:
    return "\n\n".join(_paragraphs(result, printable))


def describe_options(options: Mapping[str, str]) -> str:
    """Write flags and environment variables as a shell takes them."""
    return " ".join(joined(" " if is_flag(name) else "=", name, value) for name, value in options.items())


def _paragraphs(result: Optimization, escaped: _Escape) -> Iterator[str]:
    usage = result.usage
    yield f"# {escaped(usage.model.name)} on {escaped(result.device)}"
    yield _headline(result)
    setting = joined(
        ", ",
        f"llama.cpp {result.build}",
        counted(usage.slots, "slot") if usage.slots else "",
        f"a context of {usage.context} tokens",
        f"a {usage.kv_type} KV cache" if usage.kv_type else "",
        f"the draft model {usage.draft.name}" if usage.draft else "",
    )
    if result.speeds:
        yield _table(result)
        yield (
            f"Speeds are tokens per second through HTTP, with 95% intervals from {counted(result.rounds, 'round')} "
            f"that followed {counted(result.trials, 'trial')}. Before is the unpatched build with default options."
        )
    facts = [f"Timed with: {escaped(setting)}." if result.speeds else f"Set up with: {escaped(setting)}."]
    if result.options:
        facts.append(f"Options: `{describe_options(result.options)}`.")
    if result.rules:
        gates = ", ".join(dict.fromkeys(rule.gate for rule in result.rules))
        facts.append(f"Gates: {counted(len(result.rules), 'rule')} in gates.patch, for {gates}.")
    sizes = [
        f"{size / 2**20:+.0f} MiB of {kind} memory" for kind, size in result.extra_memory.items() if abs(size) >> 20
    ]
    if result.speeds:
        facts.append(f"Extra memory: {', '.join(sizes) or 'none'}.")
    yield _bullets(facts)
    yield "Left alone:"
    yield _bullets([escaped(sentence) for sentence in result.left_alone])


def _headline(result: Optimization) -> str:
    gains = [(each.gain.value, each.scenario) for each in result.speeds if each.gain]
    if gains:
        (least, _), (most, scenario) = min(gains), max(gains)
        return f"run.sh is {least:.2f} to {most:.2f} times as fast as before. It gains most in: {scenario.lower()}."
    if result.rules:
        return "run.sh starts the patched build with default options. The budget was too short to time it as a server."
    if result.speeds:
        return "Nothing gained: no change was clearly faster, so run.sh starts llama-server with its default options."
    return "Nothing gained: the budget was too short to compare options, so run.sh uses llama-server's defaults."


def _table(result: Optimization) -> str:
    rows = [["Scenario", "Before", "After", "Gain", "From gates", "From options"]]
    for each in result.speeds:
        parts = ("none" if part is None else f"{part.value:.2f}" for part in (each.from_gates, each.from_options))
        gain = _with_interval(each.gain, 2) if each.gain else "none"
        decimals = 0 if each.before.value >= 100 else 1
        speeds = (_with_interval(speed, decimals) for speed in (each.before, each.after))
        rows.append([each.scenario, *speeds, gain, *parts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _with_interval(measured: Measured, decimals: int) -> str:
    return f"{measured.value:.{decimals}f} ({measured.low:.{decimals}f} to {measured.high:.{decimals}f})"


def _bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {sentence}" for sentence in sentences)
