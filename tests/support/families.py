"""Tiny random checkpoints of the families that the Transformers backend serves, saved by transformers."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.tokenizer import build_tokenizer

VOCAB_SIZE = 384
HIDDEN_SIZE = 32
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
RECURRENT = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
# With many heads an indexer's scores do not tie at zero, where the choice would depend on the batch.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 6}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "glm4_moe": ROUTED,
    "gpt2": {"head_dim": None, "num_key_value_heads": None},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1},
    "olmo3": WINDOWS,
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": WINDOWS
    | {
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
    },
    "deepseek_v3": ROUTED | LATENT,
    "deepseek_v32": ROUTED | LATENT | INDEXER,
    "deepseek_v4": INDEXER
    | {
        "num_key_value_heads": 1,
        "intermediate_size": None,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "partial_rotary_factor": 0.5,
        "sliding_window": 8,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 16},
    "mamba": {"state_size": 4, "intermediate_size": None},
    "bloom": {},
    "openai-gpt": {},
}


def tiny_config(family, **changes):
    settings = COMMON | FAMILIES.get(family, {}) | changes
    kept = {key: value for key, value in settings.items() if value is not None or key.endswith("token_id")}
    return AutoConfig.for_model(family, **kept)


def tiny_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    return unsettle(AutoModelForCausalLM.from_config(tiny_config(family, **changes)))


def unsettle(hf_model):
    """Norms and biases start at one or zero, where using the wrong one would go unseen."""
    for parameter in hf_model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return hf_model.eval()


def save(hf_model, folder):
    hf_model.save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=build_tokenizer(), eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    return folder


def edit_tensors(folder, edit):
    """`edit` takes the dictionary of tensors and returns the new one."""
    path = folder / "model.safetensors"
    tensors = edit(load_file(path))
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def fp8_copy(folder, copy):
    """In blocks of 16 by 16. The weights in `folder` are rounded to the same values."""
    shutil.copytree(folder, copy)
    narrow, wide = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("proj.weight") and not any(size % 16 for size in weight.shape):
            scales = 2.0 ** torch.randint(-8, -5, [size // 16 for size in weight.shape])
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            narrow |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            wide[name] = narrow[name].float() * spread
    edit_tensors(folder, lambda tensors: tensors | wide)
    edit_tensors(copy, lambda tensors: tensors | narrow)
    edit_config(copy, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return copy
