import shlex

import pytest
import torch
from safetensors.torch import load_file

from tests.support.decoders import random_texts
from tests.support.families import edit_config, edit_tensors, save, tiny_model
from tests.support.heads import TinyEagle3, assert_drafts_match, load_pair
from thinkgate.engine.config import StartupError

TEXT = random_texts([30])[0]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    hf_model = tiny_model("qwen3", num_hidden_layers=8)
    return hf_model, save(hf_model, tmp_path_factory.mktemp("qwen3"))


@pytest.mark.parametrize(
    "settings",
    [
        {"aux_layers": (2, 4, 5)},
        {"aux_layers": (0, 3, 7), "style": "specforge", "own_embedding": True},
        {"aux_layers": (1, 2, 6), "style": "speculators", "norm_before_residual": True},
        {"aux_layers": (1, 2, 4, 6, 7), "style": "deepspec", "own_embedding": True},
        {"aux_layers": (2, 4, 5), "partial_rotary_factor": 0.25},
        {"aux_layers": (2, 4, 5), "norm_before_fc": True},
        {"aux_layers": (2, 4, 5), "fc_norm": True, "norm_output": True},
    ],
    ids=str,
)
def test_drafts_follow_each_published_config(tmp_path, qwen3, settings):
    hf_model, folder = qwen3
    reference = TinyEagle3(tmp_path, hf_model, **settings)
    assert_drafts_match(*load_pair("eagle3", folder, tmp_path), reference, TEXT)


@pytest.mark.parametrize("family", ["gpt_oss", "olmo3", "qwen3_5_text", "deepseek_v3"])
def test_a_head_reads_the_layers_of_a_target_of_another_family(tmp_path, family):
    hf_model = tiny_model(family)
    reference = TinyEagle3(tmp_path / "head", hf_model)
    assert_drafts_match(*load_pair("eagle3", save(hf_model, tmp_path), tmp_path / "head"), reference, TEXT)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"target_hidden_size": 64}, "hidden size of 64, and the target's is 32"),
        ({"vocab_size": 500}, "500 tokens, and the target 384"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, r"layers \[2, 18, 33\], and the target has 8"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 3]}, r"fc.weight of shape \[32, 96\]"),
        ({"draft_vocab_size": 100}, r"d2t of shape \[128\]"),
        ({"model_type": "deepseek_v3"}, "type 'deepseek_v3'"),
        ({"parallel_drafting": True}, "another kind of drafter"),
        ({"eagle_config": "yes"}, "Cannot use"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(tmp_path, qwen3, change, complaint):
    TinyEagle3(tmp_path, qwen3[0])
    edit_config(tmp_path, **change)
    with pytest.raises(StartupError, match=complaint):
        load_pair("eagle3", qwen3[1], tmp_path)


def test_ids_outside_the_targets_vocabulary_are_refused(tmp_path, qwen3):
    TinyEagle3(tmp_path, qwen3[0])
    edit_tensors(tmp_path, lambda tensors: tensors | {"d2t": torch.full_like(tensors["d2t"], 300)})
    with pytest.raises(StartupError, match="d2t"):
        load_pair("eagle3", qwen3[1], tmp_path)


def test_an_ordinary_model_is_not_taken_for_a_head(qwen3):
    with pytest.raises(StartupError, match="some other kind of model"):
        load_pair("eagle3", qwen3[1])


def test_the_advice_for_a_pickled_head_makes_it_load(tmp_path, qwen3, monkeypatch):
    reference = TinyEagle3(tmp_path, qwen3[0], (2, 4, 5))
    monkeypatch.chdir(tmp_path)
    torch.save(load_file("model.safetensors"), "pytorch_model.bin")
    (tmp_path / "training_args.bin").write_text("not weights")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="only pickles") as refusal:
        load_pair("eagle3", qwen3[1], tmp_path)
    exec(shlex.split(str(refusal.value).partition("python -c")[2])[0], {})
    assert_drafts_match(*load_pair("eagle3", qwen3[1], tmp_path), reference, TEXT)
