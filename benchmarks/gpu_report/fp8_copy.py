"""A copy of a 16-bit checkpoint with its projections in FP8, scaled by block as Qwen and DeepSeek publish theirs."""

import json
import math
import shutil

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from thinkgate.engine.checkpoint import Checkpoint

FP8 = torch.float8_e4m3fn


def save_fp8_copy(model, folder, device):
    """Returns the folder, or None if the model is quantized already."""
    source = Checkpoint.find(model).folder
    config = json.loads((source / "config.json").read_text())
    if config.get("quantization_config"):
        return None
    block = math.gcd(128, config.get("text_config", config)["hidden_size"])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin", "*.pth", ".*"))
    for path in source.glob("*.safetensors"):
        tensors = {}
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  (it is not iterable)
                tensor = tensors[name] = file.get_tensor(name)
                whole_blocks = tensor.ndim == 2 and not any(size % block for size in tensor.shape)
                if name.endswith("_proj.weight") and whole_blocks:
                    tensors[name], tensors[f"{name}_scale_inv"] = to_fp8(tensor.to(device), block)
        save_file(tensors, folder / path.name)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [block, block]}
    (folder / "config.json").write_text(json.dumps(config))
    if device == "cuda":
        torch.cuda.empty_cache()
    return folder


def to_fp8(weight, block):
    blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-12) / torch.finfo(FP8).max
    return (blocks / scales).to(FP8).view(weight.shape).cpu(), scales[:, 0, :, 0].contiguous().cpu()
