"""The oracle is transformers' own pass over a whole text, with no cache."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.decoders import load, make_batch, random_texts, reference_logits, served_logits
from tests.support.families import (
    edit_config,
    edit_tensors,
    save,
    tiny_config,
    tiny_model,
    unsettle,
)
from tests.support.published import V4_TINY, gpt_oss_tensors, save_holes, v4_tensors
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.cpu.abi import Format
from thinkgate.engine.models.hf.caches import weigh

PATHS = {
    "qwen3": "paged",
    "qwen3_moe": "paged",
    "glm4_moe": "paged",
    "gpt2": "paged",
    "granite": "paged",
    "olmo3": "paged",
    "gpt_oss": "paged",
    "gemma4_text": "paged",
    "deepseek_v3": "cropping",
    "bloom": "cropping",
    "deepseek_v32": "snapshots",
    "deepseek_v4": "snapshots",
    "qwen3_5_text": "snapshots",
    "qwen3_next": "snapshots",
    "mamba": "snapshots",
    "openai-gpt": "no cache",
}


def load_transformers(folder, **options):
    return load(folder, implementation="transformers", **options)


def assert_serves(model, hf_model):
    texts = random_texts()
    torch.testing.assert_close(
        served_logits(model, texts), reference_logits(hf_model, texts), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("family", PATHS)
def test_chunks_padding_and_rejected_drafts_leave_the_logits_as_transformers_has_them(tmp_path, family):
    hf_model = tiny_model(family)
    model = load_transformers(save(hf_model, tmp_path))
    assert PATHS[family] in model.traits.description
    assert ("one token a pass" in model.traits.description) <= (family == "mamba")
    assert ("MLPs batched" in model.traits.description) == (
        PATHS[family] in ("cropping", "snapshots") and family != "bloom"
    )
    assert model.traits.paged == (PATHS[family] == "paged")
    assert_serves(model, hf_model)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "deepseek_v3", "qwen3_5_text", "mamba"])
def test_bfloat16_takes_the_same_path(tmp_path, family):
    hf_model, texts = tiny_model(family), random_texts([20])
    model = load_transformers(save(hf_model, tmp_path), dtype=torch.bfloat16)
    assert PATHS[family] in model.traits.description
    assert (
        torch.cosine_similarity(served_logits(model, texts), reference_logits(hf_model, texts)).median()
        > 0.95
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v4", "deepseek_v3"])
def test_a_request_may_resume_anywhere_in_what_it_has_seen(tmp_path, family):
    hf_model, rng, text = tiny_model(family), random.Random(0), []
    model = load_transformers(save(hf_model, tmp_path))
    for _ in range(25):
        start = max(len(text) - rng.choice([0, 0, 0, 1, 2, 4, 4, 18, 50]), 0)
        text[start:] = [rng.randrange(100) for _ in range(rng.choice([1, 5, 5, 30]))]
        logits = model.logits(model.forward(make_batch([(3, start, text[start:])], blocks_per_request=256)))
        torch.testing.assert_close(logits, reference_logits(hf_model, [text])[start:], atol=2e-3, rtol=1e-3)


def test_a_rejected_draft_costs_a_bounded_replay_and_the_traits_cover_the_memory(tmp_path):
    model = load_transformers(save(tiny_model("qwen3_5_text"), tmp_path))
    passes = []
    model._embedding.register_forward_pre_hook(lambda _, given: passes.append(given[0].numel()))
    for start in range(0, 150, 2):
        model.forward(make_batch([(0, start, [1, 2, 3, 4, 5])], blocks_per_request=64))
    assert max(passes) <= 21
    assert len(passes) <= 75 + 150 // 16
    held, traits = weigh(model._executor._states), model.traits
    assert held == pytest.approx(traits.state_bytes_per_request + 153 * traits.kv_bytes_per_token, rel=0.01)
    model.release(0)
    assert weigh(model._executor._states) == 0


@pytest.mark.parametrize(("family", "mixer"), [("deepseek_v4", "self_attn"), ("qwen3_5_text", "linear_attn")])
def test_a_batch_goes_through_an_mlp_once_and_through_a_stateful_module_once_a_request(
    tmp_path, family, mixer
):
    model, seen = load_transformers(save(tiny_model(family), tmp_path)), []
    layer = model._backbone.layers[0]
    projection = next(part for part in getattr(layer, mixer).modules() if isinstance(part, torch.nn.Linear))
    for name, module in (("mixer", projection), ("mlp", layer.mlp)):
        module.register_forward_pre_hook(lambda _, given, name=name: seen.append((name, given[0].shape[1])))
    model.forward(make_batch([(0, 0, [1, 2]), (1, 0, [3]), (2, 0, [4, 5, 6])], padding=2))
    assert seen == [("mixer", 2), ("mixer", 1), ("mixer", 3), ("mlp", 6)]


def test_passes_shorten_as_the_context_grows(tmp_path, monkeypatch):
    model, lengths = load_transformers(save(tiny_model("deepseek_v3"), tmp_path)), []
    monkeypatch.setattr("thinkgate.engine.models.hf.per_request._PASS_AREA", 80)
    model.forward(make_batch([(0, 0, [1] * 10)]))
    with model._embedding.register_forward_pre_hook(lambda _, given: lengths.append(given[0].numel())):
        model.forward(make_batch([(0, 10, [2] * 15)]))
    assert lengths == [8, 4, 3]


def test_a_batch_of_nothing_but_padding_has_the_right_shape(tmp_path):
    model = load_transformers(save(tiny_model("deepseek_v3"), tmp_path))
    assert model.forward(make_batch([], padding=3)).shape == (3, 32)


def test_a_window_that_only_the_mask_applies_is_kept(tmp_path):
    layers = {"layer_types": ["chunked_attention"] * 4, "attention_chunk_size": 16}
    hf_model = tiny_model("llama4_text", moe_layers=[], intermediate_size_mlp=48, **layers)
    model = load_transformers(save(hf_model, tmp_path))
    assert "cropping" in model.traits.description
    assert_serves(model, hf_model)


def test_a_scaling_that_follows_the_length_is_the_same_at_every_position(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
    hf_model = tiny_model("phi3", head_dim=8, original_max_position_embeddings=8, rope_parameters=rope)
    model = load_transformers(save(hf_model, tmp_path))
    assert model.traits.graphable
    assert_serves(model, hf_model)


def test_only_a_model_that_never_waits_for_the_device_is_graphable(tmp_path):
    assert load_transformers(save(tiny_model("qwen3"), tmp_path / "dense")).traits.graphable
    # These experts count their tokens on the host.
    assert not load_transformers(save(tiny_model("qwen3_moe"), tmp_path / "routed")).traits.graphable


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_multimodal_checkpoint_serves_its_text_as_a_text_checkpoint_would(tmp_path, family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_hidden_layers": 1, "num_heads": 2}
    config = AutoConfig.for_model(
        family,
        text_config=tiny_config(f"{family}_text", pad_token_id=383).to_dict(),
        vision_config=vision | {"out_hidden_size": 32},
        tie_word_embeddings=False,
    )
    hf_model = unsettle(AutoModelForImageTextToText.from_config(config))
    model = load_transformers(save(hf_model, tmp_path))
    assert PATHS[f"{family}_text"] in model.traits.description
    assert_serves(model, hf_model)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"intermediate_size": 50}, r"down_proj.weight of shape \[32, 48\]"),
        ({"num_hidden_layers": 5}, "no tensor for model.layers.4"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "vit"}, "not a causal language model"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_is_refused_with_the_reason(tmp_path, change, complaint):
    edit_config(save(tiny_model("granite"), tmp_path), **change)
    with pytest.raises(StartupError, match=complaint):
        load_transformers(tmp_path)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(StartupError, match="depends on later tokens"):
        load_transformers(save(tiny_model("bert"), tmp_path))


def test_a_model_whose_output_is_not_finite_is_refused_for_that(tmp_path):
    hf_model = tiny_model("granite")
    hf_model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(StartupError, match="not finite in float32; check its weights"):
        load_transformers(save(hf_model, tmp_path))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_a_checkpoint_of_zeros_takes_the_path_that_real_weights_take(tmp_path, family):
    config, tensors = V4_TINY, v4_tensors(V4_TINY)
    if family == "gpt_oss":
        config = tiny_config(family, intermediate_size=64, quantization_config={"quant_method": "mxfp4"})
        config, tensors = config.to_dict(), gpt_oss_tensors(config)
    assert PATHS[family] in load_transformers(save_holes(tmp_path, config, tensors)).traits.description


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    save(tiny_model("granite"), tmp_path)
    (tmp_path / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (tmp_path / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"})
    assert load_transformers(tmp_path).traits.paged
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma4_text", "deepseek_v3", "mamba"])
def test_a_16_bit_checkpoint_keeps_16_bit_linear_layers_and_float32_logits(tmp_path, family):
    hf_model = tiny_model(family)
    for tensor in hf_model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    edit_tensors(
        save(hf_model, tmp_path), lambda tensors: {name: t.bfloat16() for name, t in tensors.items()}
    )
    model = load_transformers(tmp_path)
    assert {layer.format for layer in model._linears.layers} == {Format.BFLOAT16}
    assert_serves(model, hf_model)
