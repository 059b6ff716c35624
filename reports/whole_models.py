"""Describe the results of `verify`, for the terminal, the HTML page and the markdown export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from rich.console import Group

from reports.layout import figure_grids, literal, section
from reports.summary import HEADLINE_BATCH, describe_gain
from reports.text import joined
from search_spaces.catalog.profiles import short_name
from search_spaces.models.scenarios import LONG_PROMPT, MICRO_BATCHES, USUAL_KV_TYPE, USUAL_MICRO_BATCH
from search_spaces.records.table import Table
from search_spaces.records.verification import BuildName, ModelResult, Speedup

SPEEDUP_COLUMNS = ("Test", "t/s default", "t/s patched", "Speedup (95% interval)", "Control")
# A larger micro-batch takes more memory, so it counts as better only if it is this much faster.
_BETTER = 1.01
_NOISY = 0.05


def name_model(result: ModelResult) -> str:
    return joined(" ", result.model, result.quant if result.layers else "", result.device and short_name(result.device))


def describe_model(result: ModelResult) -> str:
    synthetic = f"{result.quant}, synthetic, {result.layers} layers" if result.layers else ""
    name = joined(" ", result.model, synthetic) + ("" if result.flash_attention else ", -fa 0")
    return joined(", on ", name, result.device)


def describe_test(each: Speedup) -> str:
    """Name a test as llama.cpp's own tools do, where they have a name for it."""
    names = {
        "prompt": f"pp{each.tokens or 128}, ub {each.batch}",
        "lm_head": f"pp{each.batch}" if each.depth else f"pp{each.batch}, embd",
        "generation": f"tg{each.tokens or 64}",
        "slots": f"{each.batch} slots",
        "speculative": f"speculative, drafts of {each.batch - 1}",
    }
    return joined(", ", names[each.test], describe_cache(each))


def describe_cache(each: Speedup) -> str:
    kv_type = f"{each.kv_type} KV" if each.kv_type != USUAL_KV_TYPE else ""
    return joined(", ", f"depth {each.depth}" if each.depth else "", kv_type)


def speedup_rows(result: ModelResult) -> Iterator[list[str]]:
    """Yield each test's cells under `SPEEDUP_COLUMNS`."""
    for each in result.speedups:
        gain = describe_gain(each.gain, each.interval)
        yield [describe_test(each), f"{each.shipped:.1f}", f"{each.patched:.1f}", gain, "unchanged" * each.control]


def mean_speedup(*results: ModelResult) -> float:
    """Return the geometric mean of the speedups in the prompt tests at batches 1 to 8."""
    speedups = (each for result in results for each in result.speedups)
    return geometric_mean(each.gain for each in speedups if each.test == "prompt" and each.batch <= HEADLINE_BATCH)


def noise_of(result: ModelResult) -> float:
    """Return how far the widest interval of a prompt test reaches above its speedup."""
    return max(each.interval[1] / each.gain for each in result.speedups if each.test == "prompt") - 1


def remarks(table: Table) -> list[str]:
    """Name each model's best micro-batch, and warn if the speedups are too uncertain to be read without intervals."""
    models = defaultdict(list)
    for result in table.whole_models:
        if prompts := _long_prompts(result):
            models[_best(prompts, "patched")].append(name_model(result))
    best = "; ".join(f"{batch} for {', '.join(names)}" for batch, names in sorted(models.items()))
    noise = max(map(noise_of, table.whole_models), default=0)
    warning = f"The whole models' speedups are uncertain by up to {noise:.0%}; verify again." * (noise >= _NOISY)
    return list(filter(None, [best and f"Best micro-batch: {best}.", warning]))


def _long_prompts(result: ModelResult) -> dict[int, Speedup]:
    """Return the long prompt's speedup by micro-batch, if all from the usual one on were timed."""
    prompts = {each.batch: each for each in result.speedups if (each.test, each.tokens) == ("prompt", LONG_PROMPT)}
    return prompts if prompts.keys() >= {batch for batch in MICRO_BATCHES if batch >= USUAL_MICRO_BATCH} else {}


def describe_best_micro_batch(result: ModelResult) -> str:
    """Say at which micro-batch the patched build reads a long prompt fastest."""
    if not (prompts := _long_prompts(result)):
        return ""
    now, before = _best(prompts, "patched"), _best(prompts, "shipped")
    ratio = prompts[now].patched / prompts[USUAL_MICRO_BATCH].shipped
    return (
        f"Best micro-batch: {now} ({'as' if now == before else f'{before}'} without the patch). It reads "
        f"{prompts[now].patched:.0f} t/s, {ratio:.2f} times the default build at -ub {USUAL_MICRO_BATCH}."
    )


def _best(prompts: dict[int, Speedup], build: BuildName) -> int:
    speeds = {batch: each.patched if build == "patched" else each.shipped for batch, each in prompts.items()}
    return min(batch for batch, speed in speeds.items() if speed * _BETTER >= max(speeds.values()))


def sections(table: Table, width: int) -> Iterator[Group]:
    """Yield a section of a terminal report for each model, and then the key to them."""
    for result in table.whole_models:
        small = [each for each in result.speedups if each.batch < MICRO_BATCHES[0]]
        large = [each for each in result.speedups if each not in small]
        parts = [small, large] if small and len(large) > 1 else [result.speedups]
        grids = [Group(*figure_grids(_by_batch(part), width)) for part in parts]
        checks = f"{result.launches_confirmed} launches confirmed, logits within {result.logits_error:g}"
        lines = (
            f"Prompt mean {mean_speedup(result):.3f}, noise {noise_of(result):.1%}; {checks}",
            describe_best_micro_batch(result),
        )
        yield section(f"Whole model: {describe_model(result)}", *grids, *map(literal, filter(None, lines)))
    if table.whole_models:
        yield Group("", literal("Patched speed over default; = marks a control, whose launches are unchanged."))


def _by_batch(speedups: Sequence[Speedup]) -> list[list[str]]:
    batches = sorted({each.batch for each in speedups})
    cells: dict[str, dict[int, str]] = {}
    for each in speedups:
        row = cells.setdefault(joined(", ", each.test, describe_cache(each)), {})
        row[each.batch] = f"{each.gain:.3f}{'=' if each.control else ' '}"
    titles = ["batch", *(f"{batch} " for batch in batches)]
    return [titles, *([name, *(row.get(batch, "") for batch in batches)] for name, row in cells.items())]
