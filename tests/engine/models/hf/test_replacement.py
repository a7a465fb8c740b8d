"""Matrices that the Transformers backend loads itself: those that stay packed, and those that ranks share out."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import decoders
from tests.support.decoders import make_batch, random_texts, reference_logits, served_logits
from tests.support.families import edit_tensors, save, tiny_model
from tests.support.kernels import DEVICE, TRITON
from tests.support.ranks import on_ranks
from tests.support.weight_formats import fp8, quantized_copy
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.modeling.shard import Shard

TEXTS = random_texts([21, 5])
load = partial(decoders.load, implementation="transformers")
WIDE_EXPERTS = {"moe_intermediate_size": 32}


def packed(folder, family, scheme, **settings):
    """The checkpoint's folder, and transformers' model of the weights that it stands for."""
    plain = save(tiny_model(family, **settings), folder / "plain")
    return quantized_copy(plain, scheme) if scheme else plain, AutoModelForCausalLM.from_pretrained(plain)


def assert_serves(logits, hf_model):
    torch.testing.assert_close(logits, reference_logits(hf_model, TEXTS), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "scheme", "settings"),
    [
        ("qwen3_5_text", "W4A16 with zero points", {}),
        ("qwen3_5_moe_text", "GPTQ", {}),
        ("gpt_oss", "gpt-oss", {"intermediate_size": 64}),
        ("deepseek_v4", "DeepSeek-V4", WIDE_EXPERTS),
        # Its kv_a_proj_with_mqa ends in a short block, as the published 576 rows do.
        ("deepseek_v3", "FP8 in blocks", {"kv_lora_rank": 20}),
    ],
)
def test_a_published_layout_gives_the_logits_of_its_weights(tmp_path, family, scheme, settings):
    folder, hf_model = packed(tmp_path, family, scheme, **settings)
    model = load(folder)
    assert_serves(served_logits(model, TEXTS), hf_model)
    assert not any(name.endswith("experts.down_proj") for name, _ in model._hf_model.named_parameters())


def test_packed_experts_run_on_the_triton_kernel(tmp_path, monkeypatch):
    settings = {"intermediate_size": 32, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    folder, hf_model = packed(tmp_path, "gpt_oss", "gpt-oss", **settings)
    # The interpreter is too slow for the trials of start-up.
    kernels = type(TRITON)(**vars(TRITON if DEVICE == "cuda" else REFERENCE) | {"arrange": TRITON.arrange})
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: kernels)
    model, calls = load(folder, DEVICE), []
    monkeypatch.setitem(
        vars(kernels), "expert_gemm", lambda *each: calls.append(1) or TRITON.expert_gemm(*each)
    )
    logits = model.logits(model.forward(make_batch([(0, 0, TEXTS[1])], device=DEVICE))).cpu()
    torch.testing.assert_close(logits, reference_logits(hf_model, TEXTS[1:]), atol=1e-3, rtol=1e-3)
    assert calls or DEVICE == "cuda"


def test_fp8_experts_may_be_stored_stacked(tmp_path):
    hf_model = tiny_model("glm4_moe")
    tensors, scales = hf_model.state_dict(), {}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        stored, weights = zip(*(fp8(each.shape, (16, 16)) for each in tensors[name]), strict=True)
        tensors[name].copy_(torch.stack(weights))
        tensors[name], scales[f"{name}_scale_inv"] = (
            torch.stack([each[key] for each in stored]) for key in stored[0]
        )
    edit_tensors(save(hf_model, tmp_path), lambda _: tensors | scales)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    assert_serves(
        served_logits(load(tmp_path, hf_overrides={"quantization_config": settings}), TEXTS), hf_model
    )


@pytest.mark.parametrize(
    ("family", "scheme", "settings", "cache_share"),
    [
        ("granite", None, {"attention_bias": True, "mlp_bias": True}, 0.5),
        ("glm4_moe", None, {}, 0.5),
        ("olmo3", None, {}, 1),
        ("gpt_oss", None, {}, 1),
        ("qwen3_5_text", "GPTQ in activation order", {}, 0.5),
        ("deepseek_v32", "FP8 in blocks", {}, 1),
        ("deepseek_v4", "DeepSeek-V4", WIDE_EXPERTS | {"n_shared_experts": 2}, 1),
    ],
)
def test_two_ranks_give_the_logits_of_one_and_each_holds_half_of_the_experts(
    tmp_path, family, scheme, settings, cache_share
):
    folder, hf_model = packed(tmp_path, family, scheme, **settings)

    def run(shard):
        model = load(folder, shard=shard)
        return model, served_logits(model, TEXTS)

    whole = load(folder).traits.kv_bytes_per_token
    for model, logits in on_ranks(2, run):
        assert_serves(logits, hf_model)
        assert model.traits.kv_bytes_per_token == pytest.approx(whole * cache_share, abs=4)
        experts = [module for module in model._hf_model.modules() if hasattr(module, "is_transposed")]
        assert all(len(module.forward._held) == 2 and module.down_proj.is_meta for module in experts)


@pytest.mark.parametrize(("family", "complaint"), [("granite", "does not divide"), ("gpt2", "cannot split")])
def test_a_split_that_cannot_be_made_is_refused(tmp_path, family, complaint):
    with pytest.raises(StartupError, match=complaint):
        load(save(tiny_model(family), tmp_path), shard=Shard(0, 3))
