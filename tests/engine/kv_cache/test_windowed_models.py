"""Tiny models with sliding windows through the whole engine, at contexts far past those windows."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.support.conversations import DISTINCT, SYSTEM, CheckedEngine, chat, turn
from tests.support.families import edit_tensors, save, tiny_model
from tests.support.lazy_platform import LazyPlatform
from tests.support.published import save_gpt_oss
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.kv_cache.layout import blocks_for
from thinkgate.engine.startup import load
from thinkgate.reasoning.formats import Phase

GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
QWEN = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
SETTINGS = {"block_size": 4, "max_num_batched_tokens": 23, "max_model_len": 1000, "max_redraws": 40}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    oracles = {"gpt_oss": save_gpt_oss(folder / "gpt_oss", folder / "draft_model")}
    # The draft is right more often than not, so that windows are cut at every index.
    noise = 0.03 * torch.randn_like(oracles["gpt_oss"].lm_head.weight)
    edit_tensors(
        folder / "draft_model", lambda each: each | {"lm_head.weight": each["lm_head.weight"] + noise}
    )
    for family, settings in (("gemma4_text", GEMMA | {"num_kv_shared_layers": 0}), ("qwen3", QWEN)):
        oracles[family] = tiny_model(family, **settings)
        save(oracles[family], folder / family)
    return folder, oracles


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    def usable_blocks(config, memory, per_block, limits):
        return blocks_for(limits, 160)

    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", usable_blocks)


def assert_right_through_hits_preemption_and_redraws(engine):
    assert engine.core.buffers.limits.windows
    first = chat("a", SYSTEM, turn(22, 1), limit=55)
    answer = chat("b", SYSTEM, turn(3, 2), limit=50, constraint=DISTINCT, ignore_eos=False)
    answer = replace(answer, first_phase=Phase.REASONING, thinking_budget=18, streamed=False)
    again = replace(answer, id="c", sampling=replace(answer.sampling, seed=1))
    replies = engine(first, chat("d", turn(9, 3), limit=70), chat("g", turn(9, 6), limit=70), answer, again)
    last = chat("e", first.prompt_token_ids, replies[0].ids, turn(4, 4), limit=4)
    (reply,) = engine(last)
    assert engine.cached(chat("f", last.prompt_token_ids, reply.ids, turn(4, 5), limit=4)) > [130]
    for count in ("preemptions", "resamples"):
        assert sum(getattr(report, count) for report in engine.stats), count


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("gpt_oss", "draft_model"),
        pytest.param("gemma4_text", "ngram", marks=pytest.mark.slow),
        ("qwen3", "self"),
    ],
)
def test_freed_windows_leave_the_probabilities_as_they_are(models, family, method):
    with closing(CheckedEngine(models, family, method, **SETTINGS)) as engine:
        assert_right_through_hits_preemption_and_redraws(engine)
    accepted = {accepted for report in engine.stats for _, _, accepted in report.windows}
    assert accepted >= ({0} if method == "ngram" else {0, 1, 3})


@pytest.mark.slow
def test_graphs_on_a_lazy_stream_do_too(models, monkeypatch):
    platform = LazyPlatform()
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: platform.kernels)
    with closing(CheckedEngine(models, "gpt_oss", None, platform, **SETTINGS)) as engine:
        assert_right_through_hits_preemption_and_redraws(engine)
    assert platform.replays > 50


@pytest.mark.slow
def test_two_ranks_do_too(models, monkeypatch):
    drivers, threads = [], torch.get_num_threads()
    monkeypatch.setattr(load, "Driver", lambda *arguments: drivers.append(Driver(*arguments)) or drivers[0])
    engine = CheckedEngine(models, "gpt_oss", "draft_model", tensor_parallel_size=2, **SETTINGS)
    with closing(drivers[0]), closing(engine):
        assert_right_through_hits_preemption_and_redraws(engine)
    torch.set_num_threads(threads)
