"""A GPU of each architecture that the kernels are compiled for, and the shapes of the README's models."""

from typing import NamedTuple

from thinkgate.engine.kernels.gpu.hardware import Gpu

QWEN3 = {"vocab_size": 151936, "max_position_embeddings": 40960, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_8B = QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
QWEN3_8B |= {"num_hidden_layers": 36, "tie_word_embeddings": False}
QWEN3_06B = QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
QWEN3_06B |= {"num_hidden_layers": 28, "tie_word_embeddings": True}
QWEN3_5 = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "linear_num_key_heads": 16,
}
QWEN3_5_27B = QWEN3_5 | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
QWEN3_5_27B |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
QWEN3_5_08B = QWEN3_5 | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
QWEN3_5_08B |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}


def block_drafter(kind, target, depth=5, rows=8, rank=256):
    """The config and the tensors' shapes of a dflash, dflash2 or dspark for this target, as z-lab lays them out."""
    hidden, inner, vocab, size = (
        target[key] for key in ("hidden_size", "intermediate_size", "vocab_size", "head_dim")
    )
    queries, keys = target["num_attention_heads"] * size, target["num_key_value_heads"] * size
    read = [index * target["num_hidden_layers"] // depth for index in range(depth)]
    own = {"block_size": rows - (kind == "dspark"), "mask_token_id": vocab - 1, "target_layer_ids": read}
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "mlp.down_proj": [hidden, inner],
    }
    layer |= {
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "self_attn.o_proj": [hidden, queries],
    }
    layer |= {f"self_attn.{name}_proj": [queries if name == "q" else keys, hidden] for name in "qkv"}
    layer |= {f"self_attn.{name}_norm": [size] for name in "qk"}
    weights, others = {"fc": [hidden, depth * hidden], "hidden_norm": [hidden], "norm": [hidden]}, {}
    if kind == "dflash2":
        own |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": rank, "selector_top_k": 16}
        layer |= {f"{name}_conv.kernel_projection": [hidden // 4, hidden] for name in ("attention", "mlp")}
        weights["candidate_selector.hidden_projection"] = [rank, hidden]
        others = {
            f"candidate_selector.{side}_codebook": [vocab, rank] for side in ("predecessor", "successor")
        }
        for name in (
            f"layers.{index}.{name}_conv" for index in range(depth) for name in ("attention", "mlp")
        ):
            others[f"{name}.base_kernel"] = [2, 2, hidden]
    if kind == "dspark":
        own |= {"markov_rank": rank, "enable_confidence_head": True, "confidence_head_with_markov": True}
        weights |= {f"markov_head.markov_w{side}": [vocab, rank] for side in (1, 2)}
        weights["confidence_head.proj"], others["confidence_head.proj.bias"] = [1, hidden + rank], [1]
    weights |= {f"layers.{index}.{name}": shape for index in range(depth) for name, shape in layer.items()}
    architecture = {
        "dflash": "DFlashDraftModel",
        "dflash2": "DFlash2DraftModel",
        "dspark": "DSparkDraftModel",
    }[kind]
    config = {
        "model_type": "qwen3",
        "architectures": [architecture],
        "num_hidden_layers": depth,
        "dflash_config": own,
    }
    return target | config, others | {f"{name}.weight": shape for name, shape in weights.items()}


class Model(NamedTuple):
    gpu: Gpu
    gib: float
    """The memory that CUDA reports."""


GPUS = {
    name: Model(Gpu(name, capability, shared_kib << 10, multiprocessors), gib)
    for name, capability, shared_kib, multiprocessors, gib in (
        ("A100", 80, 163, 108, 39.39),
        ("A10", 86, 99, 72, 22.05),
        ("L4", 89, 99, 58, 22.05),
        ("RTX 4090", 89, 99, 128, 23.52),
        ("H100", 90, 227, 132, 79.18),
        ("B200", 100, 227, 148, 178.3),
        ("RTX 5090", 120, 99, 170, 31.37),
    )
}
ARCHITECTURES = list({model.gpu.capability: name for name, model in GPUS.items()}.values())
