"""The oracle is transformers, on a plain checkpoint of the weights that the packed one stands for."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.decoders import MIXTURE, load, make_batch, random_texts, reference_logits, save_tiny
from tests.support.families import edit_config, edit_tensors
from tests.support.kernels import DEVICE, TRITON, relative_error
from tests.support.ranks import on_ranks
from tests.support.weight_formats import AUTO_ROUND, GPTQ, INT4, SCHEMES, compressed, quantized_copy
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.shard import Shard

TEXT = random_texts([13])[0]
DENSE_AND_EXPERTS = MIXTURE | {"num_experts": 3, "mlp_only_layers": [0], "vocab_size": 136, "head_dim": 32}
DENSE_AND_EXPERTS |= {"attention_bias": True}
FOR_ANY_FAMILY = [scheme for scheme in SCHEMES if scheme != "gpt-oss"]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A scheme's folder, and the logits that it must give."""
    made = {}

    def make(scheme):
        if scheme not in made:
            plain = tmp_path_factory.mktemp("plain")
            save_tiny(plain, "qwen3_moe", **DENSE_AND_EXPERTS)
            folder = quantized_copy(plain, scheme)
            made[scheme] = folder, reference_logits(AutoModelForCausalLM.from_pretrained(plain), [TEXT])
        return made[scheme]

    return make


def logits(folder, device="cpu", text=TEXT, **options):
    model = load(folder, device, **options)
    return model.logits(model.forward(make_batch([(0, 0, text)], device=device))).cpu()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("way", ["C", "torch", "transformers"])
@pytest.mark.parametrize("scheme", FOR_ANY_FAMILY)
def test_a_checkpoint_gives_the_logits_of_the_weights_that_it_stands_for(packed, monkeypatch, scheme, way):
    monkeypatch.setenv("THINKGATE_CPU_KERNELS", "torch" if way == "torch" else "")
    folder, expected = packed(scheme)
    assert_close(logits(folder, implementation="transformers" if way == "transformers" else "auto"), expected)


@pytest.mark.parametrize("scheme", FOR_ANY_FAMILY)
def test_two_ranks_give_the_same(packed, scheme):
    folder, expected = packed(scheme)
    assert_close(on_ranks(2, lambda shard: logits(folder, shard=shard))[0], expected)


@pytest.mark.parametrize("scheme", ["GPTQ in activation order", "NVFP4"])
def test_the_triton_kernels_give_the_same(packed, monkeypatch, scheme):
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)
    folder, expected = packed(scheme)
    assert_close(logits(folder, DEVICE, TEXT[:2]), expected[:2])


def test_rounding_on_request_leaves_4_bit_weights_as_they_are(packed):
    folder, expected = packed("AWQ")
    errors = [relative_error(logits(folder, quantization=scheme), expected) for scheme in ("int8", "int4")]
    # Only the embedding is rounded, and then the inputs too.
    assert 1e-4 < errors[0] < errors[1] < 0.05


@pytest.mark.parametrize(
    ("packing", "scheme"),
    [
        (None, "GPTQ"),
        ("auto_round", "GPTQ v2"),
        ("auto_round:gptqmodel", "GPTQ v2"),
        ("auto_round:auto_awq", "AWQ"),
    ],
)
def test_auto_round_is_read_as_its_packing_format_says(packed, packing, scheme):
    folder, expected = packed(scheme)
    overrides = {"quantization_config": AUTO_ROUND | {"packing_format": packing}}
    assert_close(logits(folder, hf_overrides=overrides), expected)


def test_a_quantized_embedding_may_be_tied(tmp_path):
    save_tiny(tmp_path / "plain", "llama", tie_word_embeddings=True)
    folder = quantized_copy(tmp_path / "plain", "W4A16 with zero points", ("embed_tokens",))
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), [TEXT])
    for implementation in ("thinkgate", "transformers"):
        assert_close(logits(folder, implementation=implementation), expected)


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        ("GPTQ", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("NVFP4 by ModelOpt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_the_settings_may_stand_in_a_file_of_their_own(tmp_path, scheme, file, settings):
    save_tiny(tmp_path / "plain", "llama", vocab_size=136)
    folder = quantized_copy(tmp_path / "plain", scheme)
    edit_config(folder, quantization_config=None)
    with pytest.raises(
        StartupError, match=r"no tensor .*q_proj.weight|that no quantization_config accounts for"
    ):
        load(folder)
    (folder / file).write_text(json.dumps(settings))
    assert_close(logits(folder), logits(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, r"awq \(the layout 'gemv'\)"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "auto_round:llm_compressor"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "2 bits of int"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "with rotations"),
        (GPTQ | {"bits": 3}, r"gptq \(3 bits\)"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "fp8", "weight_block_size": [0]}, r"fp8 \(blocks of \[0\]\)"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (compressed(("int", 2, "group")), "int2 by group"),
        (compressed(INT4) | {"transform_config": {"config_groups": {}}}, "with transforms"),
        (compressed(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_other_formats_are_refused_by_name(packed, settings, name):
    with pytest.raises(StartupError, match=f"is quantized with .*{name}.* not supported; use"):
        load(packed("AWQ")[0], hf_overrides={"quantization_config": settings})


@pytest.mark.parametrize(
    ("scheme", "key", "change", "message"),
    [
        ("AWQ", "scales", lambda tensor: tensor[:, 1:], r"o_proj.scales of shape \[2, 63\]"),
        (
            "AWQ",
            "qweight",
            lambda tensor: tensor[32:],
            r"shape \[64, 32\], where its config implies \[64, 64\]",
        ),
        ("GPTQ", "g_idx", lambda tensor: tensor + 1, "o_proj .* group indices beyond its 2 groups"),
        ("GPTQ", "qzeros", lambda tensor: tensor[:, :4], "o_proj"),
        ("W4A16", "weight_scale", None, r"no tensor .*o_proj.weight_scale"),
        ("NVFP4", "weight_global_scale", None, "o_proj .* FP4 scales in F8_E4M3"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, scheme, key, change, message):
    save_tiny(tmp_path / "plain", "llama", vocab_size=136)
    folder, name = quantized_copy(tmp_path / "plain", scheme), f"model.layers.1.self_attn.o_proj.{key}"
    edit_tensors(
        folder,
        lambda held: {n: change(t) if n == name else t for n, t in held.items() if change or n != name},
    )
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_split_that_would_cut_an_fp4_group_is_refused(tmp_path):
    save_tiny(tmp_path / "plain", "llama")
    with pytest.raises(
        StartupError, match=r"o_proj .* groups of 32 inputs, which this --tensor-parallel-size"
    ):
        load(quantized_copy(tmp_path / "plain", "MXFP4"), shard=Shard(1, 4))
