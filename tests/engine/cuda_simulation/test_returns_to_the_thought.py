"""Second thoughts and trials on graphs and a lazy stream give the tokens of a plain CPU, whatever drafts."""

import json
from dataclasses import replace

import pytest

from tests.support.checkpoints import save_pair
from tests.support.decoders import random_texts
from tests.support.lazy_platform import LazyPlatform
from tests.support.scripted import generate
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema, Regex
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.reasoning.tracker import ReasoningEnd, ThoughtLimit

DIGIT = JsonSchema(
    json.dumps({"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}), False
)
PARAGRAPHS = ((build_vocabulary().encode("\n\n")[0], 4.0),)
JOBS = [
    (DIGIT, {"second_thoughts": True, "thinking_budget": 6}, SamplingParams(seed=1, presence_penalty=0.5)),
    (
        Regex("[0-9]{2}"),
        {"second_thoughts": True, "must_think": True, "thinking_budget": 4},
        SamplingParams(seed=2),
    ),
    (DIGIT, {"early_exit": True, "thinking_budget": 30}, SamplingParams(seed=3, logit_bias=PARAGRAPHS)),
    (Regex("7"), {"early_exit": True, "thinking_budget": 30}, SamplingParams(seed=4, logit_bias=PARAGRAPHS)),
]
REQUESTS = [
    EngineCoreRequest(str(n), prompt, 60, sampling, constraint, Phase.REASONING, streamed=False, **fields)
    for n, ((constraint, fields, sampling), prompt) in enumerate(
        zip(JOBS, random_texts([7, 3, 14, 9]), strict=True)
    )
]


@pytest.fixture(scope="module", autouse=True)
def brief():
    """The test tokenizer spends a token on nearly every byte, and the models' context is short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("thinkgate.engine.core.request_manager.on_overruling", lambda sentences: "Wait.")
        patch.setattr("thinkgate.engine.core.reply.SECOND_THOUGHT", ThoughtLimit(6))
        for name, value in {"MIN_SPACING": 4, "MAX_SHARE": 4}.items():
            patch.setattr(f"thinkgate.reasoning.early_exit.{name}", value)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_pair(folder)
    return folder


def configure(folder, **settings):
    settings |= {"max_model_len": 80, "max_num_seqs": 4, "max_num_batched_tokens": 12, "block_size": 4}
    return EngineConfig(str(folder / "target"), reasoning=find_format("qwen3"), **settings)


def outcomes(core):
    try:
        replies = generate(core, REQUESTS, lockstep=True)
    finally:
        core.requests.close()
    return [
        (each.ids, replace(each.last, tokens=[], drafted_tokens=0, accepted_tokens=0)) for each in replies
    ]


@pytest.fixture(scope="module")
def expected(folder):
    found = outcomes(build_core(configure(folder, device="cpu")))
    first, second, doubtful, sure = (last for _, last in found)
    assert first.second_thoughts and second.second_thoughts and doubtful.trial_tokens
    assert sure.reasoning_end is ReasoningEnd.EARLY_EXIT
    return found


@pytest.mark.parametrize("nodes", [None, pytest.param(5, marks=pytest.mark.slow)], ids=["chain", "tree"])
def test_drafts_and_preemption_change_no_token_and_no_count(folder, expected, monkeypatch, nodes):
    platform = LazyPlatform()
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: platform.kernels)
    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: 22)
    speculative = SpeculativeConfig("self", num_speculative_tokens=3, adaptive=False, tree_nodes=nodes)
    core = build_core(configure(folder, speculative=speculative), platform)
    with platform.lazily():
        assert outcomes(core) == expected
    assert platform.replays > 20
