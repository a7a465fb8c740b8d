"""Qwen3.5 checkpoints. The recurrent layers of the tiny ones remember for long, so that a wrong state shows."""

import torch

from tests.support.families import edit_tensors, save, tiny_config, unsettle
from tests.support.heads import TinyMtp


def slow_decay(tensors):
    return {
        name: torch.linspace(-6, -1, len(tensor)) if name.endswith("A_log") else tensor
        for name, tensor in tensors.items()
    }


def save_hybrid(folder, family="qwen3_5_text"):
    """With an MTP head. Returns transformers' model of the target."""
    from transformers import AutoModelForCausalLM

    TinyMtp(folder, family, "qwen")
    edit_tensors(folder, slow_decay)
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def save_multimodal(folder, family, tied=False):
    """In the published layout, with a vision tower."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    text = tiny_config(f"{family}_text").to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = unsettle(AutoModelForImageTextToText.from_config(config))
    model.load_state_dict(slow_decay(model.state_dict()))
    save(model, folder)
    return model
