import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.decoders import (
    MIXTURE,
    load,
    make_batch,
    random_texts,
    reference_logits,
    save_as_fp8,
    save_tiny,
    served_logits,
    update_config,
)
from tests.support.kernels import DEVICE, TRITON, relative_error, use_fp8
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.dispatch import REFERENCE


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("qwen2", {}, "channel"),
        ("llama", {}, "tensor"),
        ("qwen3", {}, "block"),
        ("qwen3_moe", MIXTURE, "block"),
    ],
)
def test_an_fp8_checkpoint_gives_the_logits_of_its_rounded_weights(tmp_path, family, settings, layout):
    save_tiny(tmp_path, family, **settings)
    reference, texts = save_as_fp8(tmp_path, layout), random_texts()
    served = served_logits(load(tmp_path), texts)
    torch.testing.assert_close(served, reference_logits(reference, texts), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["channel", "block"])
def test_fp8_gemms_for_a_few_tokens_match_the_widened_weights(tmp_path, monkeypatch, layout):
    use_fp8(monkeypatch)
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)
    save_tiny(tmp_path, "qwen3_moe", **MIXTURE | {"mlp_only_layers": [0], "num_experts": 2})
    reference, texts = save_as_fp8(tmp_path, layout), random_texts([3])
    model = load(tmp_path, DEVICE)
    logits = model.logits(model.forward(make_batch([(0, 0, texts[0])], device=DEVICE))).cpu()
    assert "FP8 GEMMs" in model.traits.description
    assert relative_error(logits, reference_logits(reference, texts)) < 1e-4


@pytest.mark.parametrize(("scheme", "min_error", "max_error"), [("int8", 1e-3, 0.05), ("int4", 0.05, 0.4)])
@pytest.mark.parametrize("way", ["C", "torch", "transformers", "transformers on torch"])
@pytest.mark.parametrize(("family", "settings"), [("qwen2", {}), ("qwen3_moe", MIXTURE | {"num_experts": 2})])
def test_a_quantized_model_stays_near_the_whole(
    tmp_path, monkeypatch, family, settings, way, scheme, min_error, max_error
):
    monkeypatch.setenv("THINKGATE_CPU_KERNELS", "torch" if "torch" in way else "")
    reference, texts = save_tiny(tmp_path, family, **settings), random_texts()
    implementation = "transformers" if "transformers" in way else "auto"
    model = load(tmp_path, quantization=scheme, implementation=implementation)
    assert scheme in model.traits.description
    assert (
        min_error
        < relative_error(served_logits(model, texts), reference_logits(reference, texts))
        < max_error
    )


def test_an_int4_layer_on_the_triton_kernels_gives_what_the_references_give(tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen2")
    logits = []
    for kernels, device in ((REFERENCE, "cpu"), (TRITON, DEVICE)):
        monkeypatch.setattr(
            "thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name, kernels=kernels: kernels
        )
        draft = load(tmp_path, device).quantized("int4")
        logits.append(draft.logits(draft.forward(make_batch([(0, 0, [5, 9, 2])], device=device))).cpu())
    assert relative_error(*logits) < 1e-3


def test_experts_may_be_stored_stacked(tmp_path):
    reference, texts = save_tiny(tmp_path, "qwen3_moe", **MIXTURE), random_texts([9])
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in reference.state_dict()
    assert relative_error(served_logits(load(tmp_path), texts), reference_logits(reference, texts)) < 1e-4


def test_a_stored_head_is_used_even_if_the_config_calls_it_tied(tmp_path):
    from transformers import AutoModelForCausalLM

    save_tiny(tmp_path, "llama")
    update_config(tmp_path, tie_word_embeddings=True)
    reference, texts = AutoModelForCausalLM.from_pretrained(tmp_path), random_texts([5])
    assert relative_error(served_logits(load(tmp_path), texts), reference_logits(reference, texts)) < 1e-4


def test_a_missing_tensor_is_named(tmp_path):
    save_tiny(tmp_path, "qwen3")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"no tensor model\.layers\.1\.mlp\.up_proj\.weight"):
        load(tmp_path)


def test_a_config_that_does_not_fit_its_weights_is_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    update_config(tmp_path, intermediate_size=80)
    with pytest.raises(StartupError, match=r"shape \[96, 64\], where its config implies \[80, 64\]"):
        load(tmp_path)


def test_a_cut_file_is_named(tmp_path):
    save_tiny(tmp_path, "llama")
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"Cannot read the weights in .*model\.safetensors"):
        load(tmp_path)


def test_the_index_wins_over_a_stray_file(tmp_path):
    reference, texts = save_tiny(tmp_path, "llama"), random_texts([5])
    names = load_file(tmp_path / "model.safetensors").keys()
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    index = {"weight_map": dict.fromkeys(names, "a.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "old.safetensors")
    assert relative_error(served_logits(load(tmp_path), texts), reference_logits(reference, texts)) < 1e-4


def test_what_cannot_run_natively_goes_to_transformers_unless_native_is_demanded(tmp_path):
    reference, texts = save_tiny(tmp_path, "llama", hidden_act="gelu"), random_texts([5])
    assert relative_error(served_logits(load(tmp_path), texts), reference_logits(reference, texts)) < 1e-4
    with pytest.raises(StartupError, match="the activation 'gelu'"):
        load(tmp_path, implementation="thinkgate")
