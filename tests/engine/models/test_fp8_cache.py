from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tokenizer
from tests.support.decoders import load, random_texts, reference_logits, save_tiny, served_logits
from tests.support.scripted import generate
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.kernels.dispatch import CPU_KERNELS_VARIABLE
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core


def rewrite(folder, **new):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()
    save_file(tensors | new, file)


def error(model, expected):
    return float((served_logits(model, random_texts()) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("kernels", "implementation", "names"),
    [
        ("", "thinkgate", ("k_scale", "v_scale")),
        ("torch", "thinkgate", ("k_proj.k_scale", "v_proj.v_scale")),
        ("", "transformers", ("k_scale", "v_scale")),
    ],
)
def test_a_checkpoints_own_scales_bring_its_values_into_range(
    tmp_path, monkeypatch, kernels, implementation, names
):
    monkeypatch.setenv(CPU_KERNELS_VARIABLE, kernels)
    reference = save_tiny(tmp_path, "llama")
    attention = reference.model.layers[1].self_attn
    for name, factor in {"q": 1e-4, "k": 1e4, "v": 1e-4, "o": 1e4}.items():
        getattr(attention, f"{name}_proj").weight.data *= factor
    reference.save_pretrained(tmp_path)
    expected = reference_logits(reference, random_texts())
    unscaled = load(tmp_path, implementation=implementation, fp8_kv_cache=True)
    scales = torch.tensor([100.0, 500.0]), torch.tensor(1e-5)
    rewrite(
        tmp_path,
        **{f"model.layers.1.self_attn.{name}": each for name, each in zip(names, scales, strict=True)},
    )
    model = load(tmp_path, implementation=implementation, fp8_kv_cache=True)
    assert model.traits.kv_bytes_per_token == 2 * 2 * 2 * 16
    assert model.traits.description.endswith("an FP8 KV cache with its own scales")
    assert 1e-3 < error(model, expected) < 0.1 < error(unscaled, expected) / 2


def test_a_scale_that_is_not_positive_is_refused_only_where_it_would_be_used(tmp_path):
    save_tiny(tmp_path, "llama")
    rewrite(tmp_path, **{"model.layers.0.self_attn.kv_scale": torch.tensor(0.0)})
    load(tmp_path)
    with pytest.raises(StartupError, match=r"has 0.0 as model.layers.0.self_attn.kv_scale"):
        load(tmp_path, fp8_kv_cache=True)


def test_drafts_change_no_token_and_each_cache_has_its_own_type(tmp_path):
    save_tiny(tmp_path, "qwen3", vocab_size=len(build_vocabulary()), head_dim=16)
    save_tokenizer(tmp_path)
    config = EngineConfig(str(tmp_path), device="cpu", kv_cache_dtype="fp8", kv_cache_memory_bytes=5 << 16)
    drafter = SpeculativeConfig(
        "draft_model", str(tmp_path), num_speculative_tokens=3, adaptive=False, tree_nodes=7
    )
    replies, summaries = [], []
    for speculative in (None, drafter, replace(drafter, kv_cache_dtype="auto")):
        core = build_core(replace(config, speculative=speculative))
        try:
            replies.append(
                generate(core, [EngineCoreRequest("r", [5, 9, 70], 30, SamplingParams(seed=1))])[0].ids
            )
        finally:
            core.requests.close()
        summaries.append(core.info.summary)
    assert replies[0] == replies[1] == replies[2]
    # A token takes 128 bytes in FP8 and 512 in float32, and one block is for padding.
    for summary, token_bytes in zip(summaries, (128, 256, 640), strict=True):
        assert f"KV cache for {(5 << 16) // token_bytes - 16:,} tokens" in summary
