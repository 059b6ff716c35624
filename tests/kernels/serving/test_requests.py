"""The requests that time a server, against an object that answers as one would."""

from types import SimpleNamespace

import pytest

from kernels.serving.footprint import Footprint
from kernels.serving.requests import Requests, sized_scenarios, tokens_per_second
from kernels.serving.server import Completion


@pytest.fixture
def server():
    def complete(prompt, tokens, **fields):
        prompts.append(tuple(prompt))
        return Completion(len(prompts) / 4, {})

    prompts = []
    return SimpleNamespace(
        prompts=prompts, complete=complete, ask=lambda path, body: {"tokens": list(map(hash, body["content"].split()))}
    )


def test_a_prompt_after_another_has_a_text_that_the_server_has_not_seen_and_is_timed_alone(server):
    tokens_per_second(server, Requests(256), 0)
    assert tokens_per_second(server, Requests(256, follows_another=True), 0) == 256
    assert [len(each) for each in server.prompts] == [256] * 4
    assert server.prompts[0] == server.prompts[1] and len({each[:8] for each in server.prompts}) == 3


@pytest.mark.parametrize(("device_bytes", "titles"), [(0, []), (1, ["Prompt of 2048 tokens, after another"])])
def test_only_a_gpu_is_timed_on_a_prompt_after_another(server, device_bytes, titles):
    footprint = Footprint(device_bytes=device_bytes, device_weights_bytes=0, host_bytes=0, context=8192, threads=8)
    assert [each.title for each in sized_scenarios(server, footprint, 4, 3600) if each.follows_another] == titles
