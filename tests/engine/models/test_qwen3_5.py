"""The native Qwen3.5 against transformers, under uneven chunks, padding and rejected drafts."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.decoders import load, make_batch, random_texts, reference_logits, served_logits
from tests.support.families import edit_tensors, tiny_config
from tests.support.hybrids import save_hybrid, save_multimodal
from tests.support.ranks import on_ranks
from tests.support.weight_formats import PROJECTIONS, quantized_copy
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.config import check_divisible, unsupported

TEXTS = random_texts([58, 5, 23])
native = partial(load, implementation="thinkgate")


def assert_serves(logits, hf_model):
    torch.testing.assert_close(logits, reference_logits(hf_model, TEXTS), atol=5e-4, rtol=5e-4)


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_a_multimodal_checkpoint_gives_the_same_bits_in_any_batch_and_transformers_logits(
    tmp_path, family, tied
):
    hf_model = save_multimodal(tmp_path, family, tied)
    edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "visual" not in name})
    model = native(tmp_path)
    served = served_logits(model, TEXTS)
    assert_serves(served, hf_model)
    assert served.equal(
        torch.cat([model.logits(model.forward(make_batch([(3, 0, text)]))) for text in TEXTS])
    )
    # Two of its four layers have two KV heads of 16.
    assert model.traits.kv_bytes_per_token == 2 * 2 * 2 * 16 * 4


@pytest.mark.parametrize(
    ("family", "scheme", "ranks"),
    [
        ("qwen3_5_text", "W4A16 with zero points", 1),
        ("qwen3_5_text", "GPTQ in activation order", 2),
        ("qwen3_5_moe_text", "FP8 in blocks", 2),
    ],
)
def test_a_quantized_checkpoint_gives_the_logits_of_its_weights_whole_or_split(
    tmp_path, family, scheme, ranks
):
    save_hybrid(tmp_path / "plain", family)
    packed = quantized_copy(tmp_path / "plain", scheme, (*PROJECTIONS, "in_proj_z"))
    hf_model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    for logits in on_ranks(ranks, lambda shard: served_logits(native(packed, shard=shard), TEXTS)):
        assert_serves(logits, hf_model)


def test_it_runs_in_bfloat16_and_rounded(tmp_path):
    expected = reference_logits(save_hybrid(tmp_path, "qwen3_5_moe_text"), TEXTS)
    for options in ({"dtype": torch.bfloat16}, {"quantization": "int8"}):
        logits = served_logits(native(tmp_path, **options), TEXTS)
        assert torch.cosine_similarity(logits, expected).median() > 0.98


def test_what_it_cannot_run_is_named():
    assert "layers of the types" in unsupported(
        tiny_config("qwen3_5_text", layer_types=["linear_attention"] * 4)
    )
    with pytest.raises(StartupError, match="2 linear attention key heads; use one of 1, 2"):
        check_divisible(tiny_config("qwen3_5_text"), 4)
