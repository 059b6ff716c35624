"""The requests by which a llama-server is timed, in sizes that suit the machine's speed."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import cycle, islice

from kernels.serving.footprint import Footprint
from kernels.serving.server import Server

USUAL_PROMPT, LONG_PROMPT = 2048, 4096
_SHORTEST_PROMPT = 32
_OPENING_TOKENS = 48
_FEWEST_GENERATED, _MOST_GENERATED = 8, 128
# ggml captures a CUDA graph only after it has run the same step three times.
_WARM_UP_TOKENS = 4
# Added to a timing's seed, these give texts that no other request of that timing has.
_OTHER_SEEDS = (1000, 2000)
# A draft model gains only on text that it can predict, so generation continues ordinary prose and code.
_OPENINGS = (
    "Bread rises because yeast feeds on the sugars in flour and gives off gas. To bake a good loaf at home, first",
    'def merge(left, right):\n    """Merge two sorted lists into one sorted list."""\n    result = []\n    while',
    "The ferry left the harbour an hour late, and by the time it reached open water the wind had turned. Marta",
    "Question: Why does a database use an index, and when does an index make it slower?\nAnswer: An index",
)


@dataclass(frozen=True)
class Requests:
    """One scenario: `at_once` requests. With no tokens to generate, it times the reading of the prompt."""

    prompt: int
    generated: int = 0
    at_once: int = 1
    # Whether the prompt follows one with another text. The server then first copies that one's KV cache to the host.
    follows_another: bool = False

    @property
    def title(self) -> str:
        if not self.generated:
            return f"Prompt of {self.prompt} tokens" + ", after another" * self.follows_another
        if self.at_once > 1:
            return f"Generation, {self.at_once} requests at once"
        return "Generation, one request" if self.prompt <= _OPENING_TOKENS else f"Generation at depth {self.prompt}"


def tokens_per_second(server: Server, requests: Requests, seed: int) -> float:
    """Send the requests once to warm up, and again to time them. Generation finds its prompt in the server's cache."""
    if requests.follows_another:
        texts = [_prompt_of(server, requests.prompt, seed + each) for each in _OTHER_SEEDS]
        _, timed = (server.complete(text, 1).seconds for text in texts)
        return requests.prompt / timed
    prompts = [_prompt_of(server, requests.prompt, seed + slot) for slot in range(requests.at_once)]

    def seconds_for(tokens: int) -> float:
        def send(slot: int) -> None:
            server.complete(prompts[slot], tokens, id_slot=slot, seed=seed, cache_prompt=requests.generated > 0)

        start = time.perf_counter()
        with ThreadPoolExecutor(requests.at_once) as pool:
            list(pool.map(send, range(requests.at_once)))
        return time.perf_counter() - start

    seconds_for(_WARM_UP_TOKENS if requests.generated else 1)
    return requests.at_once * (requests.generated or requests.prompt) / seconds_for(requests.generated or 1)


def _prompt_of(server: Server, length: int, seed: int) -> list[int]:
    """Return an opening's tokens. For a longer prompt, the words of all the openings come first, in a random order."""
    opening = _OPENINGS[seed % len(_OPENINGS)]
    if length <= _OPENING_TOKENS:
        return _tokens(server, opening, is_first=True)[:length]
    words = " ".join(_OPENINGS).split()
    # The first words do not depend on the length, so the server has no earlier prompt to put away in host memory.
    filler = _tokens(server, " ".join(random.Random(seed).choices(words, k=length)), is_first=True)
    ending = _tokens(server, f"\n\n{opening}", is_first=False)[-_OPENING_TOKENS:]
    return [*islice(cycle(filler), length - len(ending)), *ending]


def _tokens(server: Server, text: str, *, is_first: bool) -> list[int]:
    tokens: list[int] = server.ask("/tokenize", {"content": text, "add_special": is_first})["tokens"]
    return tokens


def sized_scenarios(server: Server, footprint: Footprint, slots: int, seconds: float) -> Sequence[Requests]:
    """Choose the scenarios, as large as the context allows while the longest request takes about `seconds`."""
    context = footprint.context
    opening = min(_OPENING_TOKENS, context // 4)
    rate = tokens_per_second(server, Requests(opening, _FEWEST_GENERATED), 0)
    generated = min(max(round(rate * seconds / 2), _FEWEST_GENERATED), _MOST_GENERATED, context // 4)
    room = (context - generated - 1) // _SHORTEST_PROMPT * _SHORTEST_PROMPT

    longest = min(2 * _SHORTEST_PROMPT, room)
    while longest < min(LONG_PROMPT, room):
        if 2 * longest > seconds * tokens_per_second(server, Requests(longest), 0):
            break
        longest = min(2 * longest, room)
    at_once = [Requests(opening, generated, slots)] if slots > 1 else []
    prompts = [Requests(length) for length in sorted({min(USUAL_PROMPT, longest), longest})]
    # Beside the time that a CPU takes to read a prompt, the copy of a KV cache does not count.
    after_another = [replace(prompts[0], follows_another=True)] if footprint.device_bytes else []
    return [Requests(opening, generated), *at_once, *prompts, Requests(longest, generated), *after_another]
