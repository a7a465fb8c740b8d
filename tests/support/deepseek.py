"""Tiny DeepSeek models with what the published ones have: YaRN, groups of experts, biases and routing tables."""

import torch

from tests.support.families import tiny_model

KERNELS = [
    "rotate_rows",
    "store_rows",
    "pool_entries",
    "score_entries",
    "select_entries",
    "attend_latents",
    "mix_streams",
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
V3 = {
    "num_hidden_layers": 2,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
SETTINGS = {
    "deepseek_v3": V3,
    "deepseek_v32": V3,
    "deepseek_v4": {"rope_parameters": YARN, "swiglu_limit": 1.0},
}


def tiny_deepseek(family, **changes):
    hf_model = tiny_model(family, **SETTINGS[family] | changes)
    for name, tensor in hf_model.state_dict().items():
        if name.endswith(("correction_bias", "position_bias")):
            tensor.normal_(0, 0.3)
        elif name.endswith("tid2eid"):
            tensor.copy_(
                torch.rand(len(tensor), hf_model.config.n_routed_experts).topk(tensor.shape[1]).indices
            )
    return hf_model
