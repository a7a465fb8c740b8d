import pytest
import torch

from tests.support.decoders import (
    MIXTURE,
    load,
    make_batch,
    random_texts,
    reference_logits,
    save_tiny,
    served_logits,
)
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.dispatch import CPU_KERNELS_VARIABLE
from thinkgate.engine.modeling.progress import Progress


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


SHORTER = {"original_max_position_embeddings": 16}
WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3-rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORTER)),
    "linear-rope": ("llama", rope("linear")),
    "dynamic-rope": ("llama", rope("dynamic")),
    "mistral-window": ("mistral", {"sliding_window": 5, "head_dim": 24}),
    "qwen2-window": ("qwen2", WINDOWED),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, **rope("yarn", **SHORTER)}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": 0, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", MIXTURE),
    "qwen3-moe-mixed": ("qwen3_moe", MIXTURE | {"mlp_only_layers": [0], "norm_topk_prob": False}),
}


@pytest.mark.parametrize("kernels", ["", "torch"], ids=["C", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, monkeypatch, variant, kernels):
    monkeypatch.setenv(CPU_KERNELS_VARIABLE, kernels)
    family, settings = VARIANTS[variant]
    reference, texts = save_tiny(tmp_path, family, **settings), random_texts()
    model = load(tmp_path)
    assert f"decoder, {kernels or 'C'} " in model.traits.description
    served = served_logits(model, texts)
    torch.testing.assert_close(served, reference_logits(reference, texts), atol=1e-4, rtol=1e-4)


def test_a_mixture_of_experts_gives_the_same_bits_alone_and_in_a_batch(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", **MIXTURE | {"num_experts": 19, "num_experts_per_tok": 5})
    model, texts = load(tmp_path), random_texts()
    alone = [model.forward(make_batch([(0, at, [token])])) for text in texts for at, token in enumerate(text)]
    assert served_logits(model, texts).equal(model.logits(torch.cat(alone)))


def test_kernels_that_this_machine_lacks_are_refused_by_name(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    monkeypatch.setenv(CPU_KERNELS_VARIABLE, "avx1024")
    with pytest.raises(StartupError, match=r"THINKGATE_CPU_KERNELS is 'avx1024'.* portable, torch"):
        load(tmp_path)


@pytest.mark.parametrize("variant", ["qwen2-window", "smollm3", "qwen3-moe-mixed"])
def test_logits_match_transformers_on_the_triton_kernels(tmp_path, monkeypatch, variant):
    from tests.support.kernels import DEVICE, TRITON

    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)
    family, settings = VARIANTS[variant]
    reference, texts = save_tiny(tmp_path, family, **settings), random_texts([8, 2])
    model = load(tmp_path, DEVICE)
    assert "Triton" in model.traits.description
    model.forward(make_batch([(0, 0, texts[0][:7])], device=DEVICE))
    hidden = model.forward(make_batch([(0, 7, texts[0][7:]), (1, 0, texts[1])], 1, DEVICE))
    expected = reference_logits(reference, texts)[7:]
    torch.testing.assert_close(model.logits(hidden[:3]).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_logits_match_transformers_on_smollm2():
    from transformers import AutoModelForCausalLM

    checkpoint = Checkpoint.find("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [checkpoint.tokenizer.encode(text) for text in ("The capital of France is Paris, and", "1, 2, 3")]
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    served = served_logits(load(checkpoint.folder), texts)
    torch.testing.assert_close(served, reference_logits(reference, texts), atol=1e-3, rtol=1e-3)


def test_aux_hidden_states_are_the_streams_that_enter_their_layers(tmp_path):
    reference, [text] = save_tiny(tmp_path, "qwen3"), random_texts([9])
    model = load(tmp_path)
    model.set_aux_hidden_state_layers([1, 0])
    hidden = model.forward(make_batch([(0, 0, text)]))
    expected = reference(torch.tensor([text]), output_hidden_states=True)
    states = torch.cat([expected.hidden_states[layer][0] for layer in (2, 1, 0)], 1)
    torch.testing.assert_close(hidden, states, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.logits(hidden), expected.logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("implementation", ["thinkgate", "transformers"])
def test_a_forward_pass_reports_its_progress_between_large_layers(tmp_path, monkeypatch, implementation):
    monkeypatch.setattr("thinkgate.engine.layers.fused_cpu._STAGE_BYTES", 1)
    save_tiny(tmp_path, "llama", num_hidden_layers=5)
    model = load(tmp_path, implementation=implementation, progress=(progress := Progress()))
    model.forward(make_batch([(0, 0, [1])]))
    assert progress.count == 5
