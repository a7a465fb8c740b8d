"""Qwen3.5 checkpoints. The recurrent layers of the tiny ones remember for long, so that a wrong state shows."""

import torch
from safetensors.torch import save_file

from tests.support.families import edit_tensors, save, tiny_config, unsettle
from tests.support.heads import TinyMtp
from tests.support.published import save_holes
from tests.support.weight_formats import compressed


def _slow_decay(tensors):
    return {
        name: torch.linspace(-6, -1, len(tensor)) if name.endswith("A_log") else tensor
        for name, tensor in tensors.items()
    }


def save_hybrid(folder, family="qwen3_5_text"):
    """With an MTP head. Returns transformers' model of the target."""
    from transformers import AutoModelForCausalLM

    TinyMtp(folder, family, "qwen")
    edit_tensors(folder, _slow_decay)
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def save_multimodal(folder, family, tied=False):
    """In the published layout, with a vision tower."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    text = tiny_config(f"{family}_text").to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = unsettle(AutoModelForImageTextToText.from_config(config))
    model.load_state_dict(_slow_decay(model.state_dict()))
    save(model, folder)
    return model


def save_hollow_w4a16(folder, shape, group_size):
    """As compressed-tensors packs a published model. Its vision tower, MTP head and vocabulary keep 16 bits."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(
        "qwen3_5", text_config=shape, vision_config={"out_hidden_size": shape["hidden_size"]}
    )
    with torch.device("meta"):
        parameters = AutoModelForImageTextToText.from_config(config).named_parameters()
    tensors = {name: ("BF16", *parameter.shape) for name, parameter in parameters}
    root, hidden, shapes = "model.language_model.layers.", shape["hidden_size"], {}
    last = f"{root}{shape['num_hidden_layers'] - 1}."
    head = {name.replace(last, "mtp.layers.0."): each for name, each in tensors.items() if last in name}
    head |= {
        f"mtp.{name}.weight": ("BF16", hidden)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    head["mtp.fc.weight"] = ("BF16", hidden, 2 * hidden)
    for name in [
        name for name in tensors if root in name and name.endswith(("proj.weight", "qkv.weight", "z.weight"))
    ]:
        _, outputs, inputs = tensors.pop(name)
        tensors[f"{name}_packed"] = ("I32", outputs, inputs // 8)
        tensors[f"{name}_scale"] = ("BF16", outputs, inputs // group_size)
        shapes[f"{name}_shape"] = torch.tensor([outputs, inputs])
    fields = config.to_dict() | {"quantization_config": compressed(("int", 4, "group", group_size))}
    save_holes(folder, fields, tensors | head)
    save_file(shapes, folder / "shapes.safetensors")
    return str(folder)
