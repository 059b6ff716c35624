"""The ways in which a model is used. A scenario gives both the cases to tune and the command that times it whole."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from search_spaces.attention import ATTENTION_OPS, INPUT_TYPE, at_step, has_two_kernels
from search_spaces.errors import InputError
from search_spaces.models.workloads import Model, uses_of
from search_spaces.work import Case, Use, Workload

_GENERATED_TOKENS = 24
_BATCHES_PER_PROMPT = 16
# llama.cpp's defaults: the KV type, a server's slots, the micro-batch, and the most tokens in one call (`-b`).
USUAL_KV_TYPE = "F16"
USUAL_SLOTS = 4
USUAL_MICRO_BATCH = 512
_LOGICAL_BATCH = 2048
_MOST_SLOTS = 256
# At each of these micro-batches a prompt has `LONG_PROMPT` tokens, so their speeds can be compared.
MICRO_BATCHES = (32, 64, 128, 256, 512, 1024, 2048)
LONG_PROMPT = 2048
# In speculative decoding, a step yields this share of its tokens on average.
_ACCEPTED_SHARE = 0.7


@dataclass(frozen=True)
class Scenario(ABC):
    """The model decodes `batch` tokens in each step, with `depth` tokens already in a KV cache of `kv_type`."""

    batch: int = 1
    _: KW_ONLY
    depth: int = 0
    kv_type: str = USUAL_KV_TYPE

    # The program of llama.cpp that takes `flags`.
    program: ClassVar[str] = "llama-bench"
    # What sets the scenario apart from one sequence that needs every token's logits.
    kind: ClassVar[str] = ""

    @property
    def label(self) -> str:
        """The name that tells this scenario from others of the same batch size. It is empty for the usual one."""
        kv_type = f"{self.kv_type} KV" if self.kv_type != USUAL_KV_TYPE else ""
        return ", ".join(filter(None, [self.kind, f"depth {self.depth}" if self.depth else "", kv_type]))

    def uses(self, model: Model, weight_type: str) -> Workload:
        """Return the model's cases of one type, and how often each runs in a step."""
        uses = uses_of(model, weight_type, [self.batch])
        return tuple(use._replace(case=self._sized(use.case), scenario=self.label) for use in uses)

    def attention_uses(self, model: Model) -> Workload:
        """Return the model's cases of attention and gated delta net that have two kernels to choose between."""
        counts: Counter[Case] = Counter()
        for case in (case for case in model.ops if case.op in ATTENTION_OPS):
            counts[at_step(case, self.batch, self.depth, self.kv_type)] += model.ops[case]
        return tuple(
            Use(model.name, INPUT_TYPE, case, n, self.label) for case, n in counts.items() if has_two_kernels(case)
        )

    def flags(self) -> list[str]:
        """Return the flags with which `program` times this scenario, apart from the model and its placement."""
        flags = f"{self._test_flags()} {self._depth_flags()}".split()
        if self.batch > _LOGICAL_BATCH:
            flags += ["-b", str(self.batch)]
        if self.kv_type != USUAL_KV_TYPE:
            flags += ["-ctk", self.kv_type.lower(), "-ctv", self.kv_type.lower()]
        return flags

    @abstractmethod
    def _test_flags(self) -> str:
        """The flags that say what to decode. The first repetition is slow, since ggml captures its CUDA graph then."""

    def _depth_flags(self) -> str:
        return f"-d {self.depth}" if self.depth else ""

    def _sized(self, case: Case) -> Case:
        """Give the case this scenario's value of each further dimension that it has, such as attention's depth."""
        return case.with_dimensions(**{name: vars(self).get(name, value) for name, value in case.extra})


class Generation(Scenario):
    """One sequence generates one token in each step."""

    def _test_flags(self) -> str:
        # The micro-batch is that in which the cache is filled. A small one makes the context quicker to set up.
        return f"-p 0 -n {_GENERATED_TOKENS} -ub {USUAL_MICRO_BATCH if self.depth else 8} -r 3"


class Prompt(Scenario):
    """A prompt is read in micro-batches of `batch` tokens."""

    kind = "prompt"

    def uses(self, model: Model, weight_type: str) -> Workload:
        # Only the prompt's last token goes through lm_head, and the prompt is long enough to make that negligible.
        return tuple(use for use in super().uses(model, weight_type) if use.case.op != "lm_head")

    def _test_flags(self) -> str:
        # The prompt is a whole number of micro-batches, since a shorter last one would launch other kernels.
        if self.batch < MICRO_BATCHES[0]:
            return f"-p {_BATCHES_PER_PROMPT * self.batch} -n 0 -ub {self.batch} -r 3"
        batches = max(1, LONG_PROMPT // self.batch)
        # Capturing the CUDA graph takes a few micro-batches, which only the median of three leaves out.
        repetitions = 1 if batches > _BATCHES_PER_PROMPT else 3
        return f"-p {batches * self.batch} -n 0 -ub {self.batch} -r {repetitions}"


class SpeculativeStep(Scenario):
    """The model checks `batch` drafted tokens at once, so it needs the logits of every one."""

    def _test_flags(self) -> str:
        if self.depth:
            # With embeddings, every token that fills the cache would go through lm_head too.
            return f"-p {self.batch} -n 0 -ub {USUAL_MICRO_BATCH} -r 7"
        # Asking for embeddings sends every token through lm_head. Each repetition is one step.
        return f"-p {self.batch} -n 0 -ub {max(self.batch, 32)} -embd 1 -r 15"


class Speculation(Scenario):
    """A server decodes speculatively: a draft model proposes all but one of the `batch` tokens of each step."""

    program = "llama-server"
    kind = "speculative"

    def _test_flags(self) -> str:
        # Drafts are accepted by a seeded draw, so that any weights will do and both builds take the same steps.
        lengths = f"--spec-draft-n-max {self.batch - 1} --spec-synth-len {_ACCEPTED_SHARE * self.batch:g}"
        return f"{lengths} --spec-draft-p-min 0 -np 1 -c 512"


class Slots(Scenario):
    """`batch` sequences each generate one token in each step, as a server's slots do."""

    program = "llama-batched-bench"
    kind = "slots"

    def attention_uses(self, model: Model) -> Workload:
        # No gate has a say on the attention of several sequences.
        return ()

    def _test_flags(self) -> str:
        return f"-npl {self.batch},{self.batch},{self.batch} -ntg {_GENERATED_TOKENS}"

    def _depth_flags(self) -> str:
        # With no prompt the program prints NaN in its JSON, and it silently skips a test that overflows the context.
        prompt = max(self.depth, 1)
        return f"-npp {prompt} -c {self.batch * (prompt + _GENERATED_TOKENS)}"


def require_slots(slots: int | None) -> None:
    if slots is not None and not 1 <= slots <= _MOST_SLOTS:
        raise InputError(f"llama-server cannot have {slots} slots; give 1 to {_MOST_SLOTS}")
