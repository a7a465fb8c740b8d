"""A tiny Qwen3.5 through the whole engine. Whatever becomes of its states, each token has transformers' probability."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.block_drafters import TinyBlockDrafter
from tests.support.conversations import DISTINCT, HEADER, SYSTEM, CheckedEngine, chat, turn
from tests.support.families import edit_tensors
from tests.support.heads import TinyEagle3
from tests.support.hybrids import save_hybrid
from tests.support.lazy_platform import LazyPlatform
from thinkgate.reasoning.formats import Phase

DENSE, MOE = "qwen3_5_text", "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrids")
    oracles = {family: save_hybrid(folder / family, family) for family in (DENSE, MOE)}
    TinyEagle3(folder / "eagle3", oracles[DENSE])
    save_hybrid(folder / "draft_model")
    # It is right more often than not, so that windows are cut at every index.
    noise = 0.03 * torch.randn_like(oracles[DENSE].lm_head.weight)
    edit_tensors(
        folder / "draft_model", lambda each: each | {"lm_head.weight": each["lm_head.weight"] + noise}
    )
    return folder, oracles


def assert_right_through_hits_preemption_and_redraws(engine):
    first = chat("a", SYSTEM, turn(22, 1), limit=30)
    answer = chat("b", SYSTEM, turn(3, 2), limit=50, constraint=DISTINCT, ignore_eos=False)
    answer = replace(answer, first_phase=Phase.REASONING, thinking_budget=18, streamed=False)
    answer = replace(answer, sampling=replace(answer.sampling, seed=3))
    replies = engine(first, answer, chat("c", turn(5, 3), limit=30))
    (second,) = engine(chat("d", first.prompt_token_ids, replies[0].ids, turn(4, 4), limit=4))
    assert replies[1].last.cached_tokens and second.last.cached_tokens
    assert sum(report.preemptions for report in engine.stats) and sum(
        report.resamples for report in engine.stats
    )


@pytest.mark.parametrize(
    ("family", "method"),
    [*((DENSE, method) for method in ("ngram", "draft_model", "self", "eagle3", "dflash")), (MOE, "mtp")],
)
def test_every_drafter_leaves_the_probabilities_as_they_are(models, monkeypatch, family, method):
    if method == "dflash":
        TinyBlockDrafter(models[0] / method, models[1][family])
    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: 38)
    with closing(CheckedEngine(models, family, method, block_size=4, max_num_batched_tokens=45)) as engine:
        assert_right_through_hits_preemption_and_redraws(engine)
    accepted = {accepted for report in engine.stats for _, _, accepted in report.windows}
    assert accepted >= ({0, 1, 3} if method in ("draft_model", "self") else {0})


@pytest.mark.parametrize(("family", "method"), [(DENSE, None), (MOE, "mtp")])
def test_graphs_on_a_lazy_stream_do_too(models, monkeypatch, family, method):
    platform = LazyPlatform()
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: platform.kernels)
    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: 38)
    with closing(
        CheckedEngine(models, family, method, platform, block_size=4, max_num_batched_tokens=45)
    ) as engine:
        assert_right_through_hits_preemption_and_redraws(engine)
    assert platform.replays > 50


def test_a_conversation_resumes_wherever_it_can_branch(models):
    question = turn(29, 1)  # The header then crosses a block boundary, which the checkpoint must wait for.
    with closing(CheckedEngine(models, DENSE, method="self")) as engine:
        (reply,) = engine(chat("first", SYSTEM, question, limit=47))
        assert engine.cached(chat("another user", SYSTEM, turn(9, 2))) == [48]
        assert engine.cached(chat("thought dropped", SYSTEM, question, HEADER[:2], turn(9, 3))) == [64]
        assert engine.cached(chat("reply kept", SYSTEM, question, HEADER, reply.ids, turn(9, 4))) == [128]
        assert engine.cached(chat("salted", SYSTEM, question, cache_salt="other")) == [0]


def test_only_a_system_prompt_costs_a_step_of_its_own_and_choices_share_their_prompt(models):
    def note(running):
        running.append(len(engine.core.scheduler.running))

    with closing(CheckedEngine(models, DENSE)) as engine:
        for turns, steps in (([turn(90, 1)], 1), ([SYSTEM, turn(45, 1)], 2)):
            running = []
            engine(chat("a", *turns, limit=1), between_steps=partial(note, running))
            assert sum(running) == steps - 1
        assert engine.cached(*(chat(name, turn(40, 5), turn(40, 6)) for name in "abc")) == [0, 80, 80]


def test_a_prefix_that_two_texts_share_is_saved_for_the_third(models):
    with closing(CheckedEngine(models, DENSE)) as engine:
        texts = [chat(str(n), turn(70, 0), turn(40, n), turn_start_token_ids=()) for n in (1, 2, 3)]
        assert [engine.cached(text) for text in texts] == [[0], [0], [64]]


@pytest.mark.parametrize(
    ("settings", "slots", "hits"),
    [
        ({"enable_prefix_caching": False}, 3, False),
        ({"kv_cache_memory_bytes": 170_000, "block_size": 8}, 1, False),
        ({"kv_cache_memory_bytes": 340_000, "block_size": 64}, 3, True),
    ],
)
def test_with_few_slots_and_aborts_every_slot_comes_back(models, settings, slots, hits):
    rng, strays = random.Random(0), []

    def request(name):
        return chat(name, SYSTEM, turn(rng.choice([2, 19, 60]), 1), limit=rng.randrange(1, 30))

    def disturb():
        if rng.random() < 0.1:
            strays.append(f"stray {len(strays)}")
            engine.core.requests.add(request(strays[-1]))
        elif strays and rng.random() < 0.3:
            engine.core.requests.abort(strays[-1])

    with closing(CheckedEngine(models, DENSE, method="ngram", **settings)) as engine:
        replies = engine(*map(request, "abcdef"), between_steps=disturb)
        for name in strays:
            engine.core.requests.abort(name)
    states = engine.core.scheduler.states
    assert sorted([*states._blank, *states._saved.values()]) == list(range(slots))
    assert any(reply.last.cached_tokens for reply in replies) == hits
