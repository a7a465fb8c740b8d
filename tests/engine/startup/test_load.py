import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from tokenizers import Tokenizer, models

from tests.support.checkpoints import save_pair, save_tokenizer
from tests.support.scripted import generate
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.execution.cuda_graphs import bucket_sizes
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup import memory
from thinkgate.engine.startup.load import build_core


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    save_pair(folder)
    shutil.copytree(folder / "draft", folder / "stranger")
    save_tokenizer(folder / "stranger", Tokenizer(models.BPE({"a": 0, "<|im_end|>": 1}, [])))
    shutil.copytree(folder / "draft", folder / "torn")
    (folder / "torn" / "model.safetensors").write_bytes(b"half a download")
    return folder


def configure(folder, draft=None, model="target", **settings):
    speculative = draft and SpeculativeConfig("draft_model", str(folder / draft), adaptive=False)
    speculative = SpeculativeConfig("self", adaptive=False) if draft == "self" else speculative
    return EngineConfig(str(folder / model), speculative=speculative, **{"device": "cpu"} | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "missing"}, "is not a folder"),
        ({"model": "."}, "no .safetensors files"),
        ({"model": "torn"}, "Cannot read .*model.safetensors"),
        ({"draft": "stranger"}, "another tokenizer"),
        ({"max_model_len": 999}, "more than the 256 positions"),
        ({"max_model_len": 256, "kv_cache_memory_bytes": 50_000}, "lower --max-model-len"),
        ({"kv_cache_memory_bytes": 1 << 60}, "--kv-cache-memory-bytes asks for"),
        ({"draft": "self", "quantization": "int4"}, "no faster than the model"),
        ({"draft": "self", "tensor_parallel_size": 2}, "runs on one device"),
        ({"device": "toaster"}, "not a device"),
        ({"device": "cuda:99"}, "try --device cpu"),
    ],
)
def test_a_start_up_that_cannot_work_stops_with_one_sentence(folder, settings, message):
    with pytest.raises(StartupError, match=message) as caught:
        build_core(configure(folder, **settings))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("share", "settings", "message"),
    [
        (0.1, {}, "need .* choose a smaller model"),
        (0.23, {}, "with --quantization int4 they would need"),
        (0.5, {"draft": "self"}, "with --quantization int8 and no drafter they would need"),
        (1.1, {"draft": "self"}, "and its draft need .* with no drafter they would need"),
        (1.9, {"draft": "draft"}, "and its draft need .* with no drafter they would need"),
        (
            9,
            {"draft": "draft", "max_model_len": 256, "kv_cache_memory_bytes": 1024 * 16 * 5},
            "max-model-len to 64,",
        ),
    ],
)
def test_what_cannot_fit_is_refused_before_the_load_with_what_would(
    folder, monkeypatch, share, settings, message
):
    weights = (folder / "target" / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "available_bytes", lambda config, platform: int(share * weights))
    monkeypatch.setattr("thinkgate.engine.startup.load.load_model", lambda *_: pytest.fail("the load began"))
    with pytest.raises(StartupError, match=message):
        build_core(configure(folder, **settings))


def test_a_cpu_sends_each_token_before_it_starts_on_the_next(folder):
    core, sent = build_core(configure(folder, "self")), []
    try:
        core.requests.add(EngineCoreRequest("r", [1, 2, 3], 9, ignore_eos=True))
        core.builder.build = lambda *_, **__: sent.append("drafting")
        core.step(lambda outputs, stats: sent.extend("token" for output in outputs for _ in output.tokens))
        assert sent == ["token", "drafting"]
    finally:
        core.requests.close()


def test_a_context_that_was_not_set_shrinks_to_the_cache_and_a_draft_may_be_padded_differently(folder):
    core = build_core(configure(folder, "draft", kv_cache_memory_bytes=1024 * 16 * 5))
    try:
        assert core.info.max_model_len == 64
        assert len(generate(core, [EngineCoreRequest("r", [319, 1], 62, ignore_eos=True)])[0].ids) == 62
    finally:
        core.requests.close()


def test_padding_to_a_bucket_wastes_at_most_a_quarter_of_a_large_batch():
    sizes = bucket_sizes(2000)
    assert sizes[-1] == 2048
    assert all(larger <= 1.25 * size for size, larger in pairwise(sizes) if size >= 128)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("draft", [None, "draft", "self"])
def test_cuda_graphs_give_the_tokens_of_the_cpu(folder, draft):
    requests = [
        EngineCoreRequest(str(n), [1, 2, n], 40, SamplingParams(seed=n, top_k=20), ignore_eos=True)
        for n in range(5)
    ]
    config, replies = configure(folder, draft, dtype="float32", max_num_seqs=8), []
    for device in ("cpu", "cuda"):
        core = build_core(replace(config, device=device, kv_cache_memory_bytes=1 << 24))
        replies.append([reply.ids for reply in generate(core, requests)])
        core.requests.close()
    assert replies[0] == replies[1]
