"""The engine on a scripted clock, where each token of a forward pass takes a set time."""

from types import SimpleNamespace

import pytest

from tests.support.scripted import ScriptedModel, generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

VOCABULARY = build_vocabulary()


class TimedModel(ScriptedModel):
    def __init__(self, token_seconds):
        super().__init__(VOCABULARY, lambda context: 65)
        self.token_seconds, self.now, self.steps = token_seconds, 0.0, []

    def forward(self, batch):
        self.steps.append(len(batch.tokens))
        self.now += 0.1 + self.token_seconds * len(batch.tokens)
        return super().forward(batch)


@pytest.fixture
def engine(monkeypatch):
    def engine(token_seconds):
        model = TimedModel(token_seconds)
        monkeypatch.setattr(
            "thinkgate.engine.core.engine_core.time", SimpleNamespace(perf_counter=lambda: model.now)
        )
        settings = {"max_model_len": 4096, "max_num_batched_tokens": 2048, "async_scheduling": False}
        return model, scripted_core(VOCABULARY, model, **settings)

    return engine


def prompt(name, length, max_tokens=1):
    return EngineCoreRequest(str(name), [name] * length, max_tokens, SamplingParams(temperature=0))


def test_a_stream_waits_about_a_second_for_a_long_prompt_even_as_the_machine_slows(engine):
    model, core = engine(0.01)
    core.requests.add(prompt(1, 5, max_tokens=3000))
    generate(core, [prompt(2, 600)])
    for token_seconds in (0.01, 0.04):
        model.token_seconds, model.steps = token_seconds, []
        generate(core, [prompt(int(1000 * token_seconds), 1000)])
        assert all(0.6 < tokens * token_seconds < 1.1 for tokens in model.steps[1:-1])
        assert len(model.steps) > 8


def test_with_no_stream_to_hold_up_chunks_are_longer(engine):
    model, core = engine(0.02)
    generate(core, [prompt(1, 2000)])
    assert all(3 < tokens * 0.02 < 4.2 for tokens in model.steps[2:-1])


def test_a_fast_device_soon_takes_the_whole_token_budget(engine):
    model, core = engine(1e-5)
    generate(core, [prompt(1, 4000), prompt(2, 4000)])
    assert max(model.steps[:5]) >= 2047
