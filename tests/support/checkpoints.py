"""A tiny random target with the small tokenizer, and a draft that agrees with it more often than not."""

import torch

from tests.support.decoders import save_tiny
from tests.support.tokenizer import build_tokenizer, build_vocabulary


def save_tokenizer(folder, tokenizer=None):
    from transformers import PreTrainedTokenizerFast

    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer or build_tokenizer(), eos_token="<|im_end|>")
    fast.save_pretrained(folder)


def save_pair(folder):
    """Writes folder/target and folder/draft, whose vocabulary is padded less. Returns transformers' target."""
    vocabulary = build_vocabulary()
    settings = {"max_position_embeddings": 256, "eos_token_id": vocabulary.end_of_turn[0], "head_dim": 16}
    target = save_tiny(folder / "target", "llama", vocab_size=len(vocabulary), **settings)
    draft = save_tiny(folder / "draft", "llama", vocab_size=vocabulary.tokenizer.get_vocab_size(), **settings)
    for copy, original in zip(draft.parameters(), target.parameters(), strict=True):
        copy.data = original.data[: len(copy)] + 0.01 * torch.randn_like(copy)
    draft.save_pretrained(folder / "draft")
    for role in ("target", "draft"):
        save_tokenizer(folder / role)
    return target
