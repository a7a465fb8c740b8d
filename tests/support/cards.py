"""A card of each architecture that the kernels are compiled for, and the shapes of the README's models."""

from typing import NamedTuple

from thinkgate.engine.kernels.gpu.cards import Card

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


class Model(NamedTuple):
    card: Card
    gib: float
    """The memory that CUDA reports."""


CARDS = {
    name: Model(Card(name, capability, shared_kib << 10, multiprocessors), gib)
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
ARCHITECTURES = list({model.card.capability: name for name, model in CARDS.items()}.values())
