import json

import pytest
import torch
from transformers import AutoConfig

from tests.support.decoders import load, random_texts, reference_logits, save_tiny, served_logits
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
THETA = {"rope_theta": 500.0}


def config_with(folder, overrides):
    return Checkpoint(str(folder), folder, overrides).config


@pytest.mark.parametrize("implementation", ["thinkgate", "transformers"])
def test_yarn_from_an_override_gives_the_logits_of_a_model_saved_with_it(tmp_path, implementation):
    plain = save_tiny(tmp_path, "qwen3", max_position_embeddings=16, rope_parameters=dict(THETA))
    scaled, texts = save_tiny(tmp_path / "scaled", "qwen3", rope_parameters=YARN | THETA), random_texts([41])
    overrides = {"rope_scaling": YARN, "max_position_embeddings": 64}
    served = served_logits(load(tmp_path, hf_overrides=overrides, implementation=implementation), texts)
    torch.testing.assert_close(served, reference_logits(scaled, texts), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(served, reference_logits(plain, texts), atol=1e-2)


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        THETA | {"rope_scaling": None},
        THETA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": THETA | {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_either_name_replaces_the_scaling_of_an_old_or_a_new_file_and_keeps_its_base(tmp_path, stored, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | stored))
    assert config_with(tmp_path, {name: YARN}).rope_parameters == YARN | THETA
    assert config_with(tmp_path, {name: None}).rope_parameters == {"rope_type": "default"} | THETA
    assert config_with(tmp_path, {name: YARN, "rope_theta": 9.0}).rope_parameters == YARN | {
        "rope_theta": 9.0
    }


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}])
def test_a_multimodal_model_is_scaled_in_the_full_attention_of_its_text_model(tmp_path, overrides):
    stored = AutoConfig.for_model("gemma3", text_config={"num_hidden_layers": 6})
    stored.save_pretrained(tmp_path)
    text = config_with(tmp_path, overrides | {"max_position_embeddings": 64}).text_config
    before = stored.text_config.rope_parameters
    assert text.rope_parameters == before | {"full_attention": before["full_attention"] | YARN}
    assert (text.num_hidden_layers, text.max_position_embeddings) == (6, 64)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scaling": "yarn"}, "must be a JSON object"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "with --hf-overrides: .*factor"),
        ({"hidden_size": "wide"}, "with --hf-overrides: .*hidden_size"),
    ],
)
def test_an_override_that_makes_no_config_is_named(tmp_path, overrides, message):
    AutoConfig.for_model("qwen3").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=message):
        config_with(tmp_path, overrides)
