"""Lossless sampling hides a miswired head, so these compare the drafts' own logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_layers

from tests.support.decoders import make_batch, random_texts, reference_logits
from tests.support.families import edit_tensors, fp8_copy, save, tiny_model
from tests.support.heads import TinyMtp, assert_drafts_match, drafted_logits, load_pair
from thinkgate.engine.config import StartupError

TEXT = random_texts([39])[0]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_drafts_equal_those_of_transformers_own_mtp_model(tmp_path, family):
    TinyMtp(tmp_path, family, "deepseek")
    hf_model = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    # transformers knows the head's layer index only for the depths of the released models.
    hf_model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]
    oracle = modeling_layers.MtpModel.from_pretrained(hf_model).requires_grad_(False)
    tokens = torch.tensor([TEXT])
    states = hf_model.model(tokens[:, :-2]).last_hidden_state
    drafts, _ = drafted_logits(*load_pair("mtp", tmp_path), TEXT)
    for length in (1, 2, 7, 8, 20, len(drafts)):
        positions = torch.arange(1, length + 1)[None]
        mask = torch.ones_like(positions)
        _, logits, _ = oracle(tokens[:, 1 : length + 1], states[:, :length], mask, positions, None)
        torch.testing.assert_close(drafts[length - 1], logits[0, 0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "layout", "implementation"),
    [
        ("deepseek_v3", "deepseek", "auto"),
        ("deepseek_v32", "deepseek", "auto"),
        ("deepseek_v4", "deepseek_v4", "auto"),
        ("deepseek_v4", "deepseek_v4", "transformers"),
        ("glm4_moe", "deepseek", "auto"),
        ("qwen3_5_text", "qwen", "auto"),
        ("qwen3_5_moe_text", "qwen", "auto"),
        ("qwen3_next", "qwen", "auto"),
        ("qwen2", "mimo", "auto"),
        ("qwen2", "mimo", "transformers"),
        ("qwen3", "deepseek", "auto"),
        ("qwen3_moe", "qwen", "auto"),
    ],
)
def test_first_and_later_drafts_follow_the_published_layout(tmp_path, family, layout, implementation):
    reference = TinyMtp(tmp_path, family, layout)
    target, head = load_pair("mtp", tmp_path, implementation=implementation)
    assert_drafts_match(target, head, reference, TEXT)
    assert head.traits.paged


@pytest.mark.parametrize(("family", "layout"), [("deepseek_v4", "deepseek_v4"), ("qwen3_5_text", "qwen")])
def test_a_head_runs_in_bfloat16(tmp_path, family, layout):
    TinyMtp(tmp_path, family, layout)
    exact, _ = drafted_logits(*load_pair("mtp", tmp_path), TEXT)
    rounded, _ = drafted_logits(*load_pair("mtp", tmp_path, dtype=torch.bfloat16), TEXT)
    assert torch.cosine_similarity(exact, rounded.float()).median() > 0.95


@pytest.mark.parametrize(("family", "layout"), [("deepseek_v4", "deepseek_v4"), ("qwen2", "mimo")])
def test_a_head_leaves_the_targets_logits_as_they_were(tmp_path, family, layout):
    TinyMtp(tmp_path, family, layout)
    target, _ = load_pair("mtp", tmp_path)
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(tmp_path), [TEXT])
    logits = target.logits(target.forward(make_batch([(0, 0, TEXT)])))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("family", "layout"), [("deepseek_v3", "deepseek"), ("qwen3_5_moe_text", "qwen")])
def test_an_fp8_head_drafts_as_its_rounded_weights_do(tmp_path, family, layout):
    TinyMtp(tmp_path / "wide", family, layout)
    narrow = fp8_copy(tmp_path / "wide", tmp_path / "narrow")
    found, expected = (
        drafted_logits(*load_pair("mtp", folder), TEXT[:9]) for folder in (narrow, tmp_path / "wide")
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_checkpoint_whose_config_counts_a_head_that_it_lacks_is_refused(tmp_path):
    save(tiny_model("deepseek_v3", num_nextn_predict_layers=1), tmp_path)
    with pytest.raises(StartupError, match="has no MTP head"):
        load_pair("mtp", tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "glm4_moe"])
@pytest.mark.parametrize("module", ["hnorm", "shared_head.norm", "self_attn.o_proj"])
def test_a_missing_or_misshapen_tensor_of_the_head_is_named(tmp_path, family, module):
    TinyMtp(tmp_path, family, "deepseek")
    name, last = f"model.layers.4.{module}.weight", module.split(".")[-1]
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensors[name][:-1]})
    with pytest.raises(StartupError, match=rf"{last}.weight of shape \[31"):
        load_pair("mtp", tmp_path)
    edit_tensors(tmp_path, lambda tensors: {key: tensors[key] for key in tensors if key != name})
    with pytest.raises(StartupError, match=f"no tensor .*{last}.weight"):
        load_pair("mtp", tmp_path)
