"""Whole forward passes on the C kernels. No transformers here, which is slow to import under a sanitizer."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.support.decoders import (
    BLOCK_SIZE,
    BLOCKS_PER_REQUEST,
    MAX_NUM_SEQS,
    TINY,
    make_batch,
    random_texts,
    served_logits,
)
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.kernels.dispatch import CPU_KERNELS_VARIABLE
from thinkgate.engine.layers import fused_cpu as fused
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.models.llama import LlamaModel

LAYER = {
    "input_layernorm": [64],
    "post_attention_layernorm": [64],
    "self_attn.q_norm": [24],
    "self_attn.k_norm": [24],
    "self_attn.q_proj": [96, 64],
    "self_attn.k_proj": [48, 64],
    "self_attn.v_proj": [48, 64],
    "self_attn.o_proj": [64, 96],
    "mlp.gate_proj": [72, 64],
    "mlp.up_proj": [72, 64],
    "mlp.down_proj": [64, 72],
}


@pytest.fixture
def load(tmp_path, monkeypatch, backend):
    monkeypatch.setenv(CPU_KERNELS_VARIABLE, backend)
    shapes = {f"layers.{n}.{name}": shape for n in range(3) for name, shape in LAYER.items()}
    shapes |= {"embed_tokens": [131, 64], "norm": [64]}
    save_file(
        {f"{n}.weight": (0.3 * torch.randn(s)).bfloat16() for n, s in shapes.items()},
        tmp_path / "a.safetensors",
    )
    settings = {"model_type": "mistral", "num_hidden_layers": 3, "intermediate_size": 72, "head_dim": 24}
    settings |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 100.0}}
    config = SimpleNamespace(**TINY | settings, sliding_window=20)
    checkpoint = Checkpoint("tiny", tmp_path)
    vars(checkpoint)["config"] = config

    def load(dtype=torch.float32, quantization=None):
        model = LlamaModel(checkpoint, LoadOptions(torch.device("cpu"), dtype, 64, quantization=quantization))
        model.allocate_cache(1 + MAX_NUM_SEQS * BLOCKS_PER_REQUEST, BLOCK_SIZE)
        return model

    return load


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_logits_have_the_same_bits_alone_in_a_batch_and_in_a_window(load, dtype, quantization):
    model, texts = load(dtype, quantization), random_texts()
    alone = [
        model.logits(model.forward(make_batch([(0, position, [token])])))
        for text in texts
        for position, token in enumerate(text)
    ]
    assert served_logits(model, texts).equal(torch.cat(alone).float())


def test_layers_in_one_call_give_the_bits_of_one_call_for_each_kernel(load, monkeypatch):
    together = served_logits(load(), random_texts())
    monkeypatch.setattr(fused, "_linears", lambda layer: [])
    assert served_logits(load(), random_texts()).equal(together)
