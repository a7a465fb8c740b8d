"""Rewrites a tiny checkpoint in each published weight format, with random codes, scales and zero points.

A packer takes a shape, and returns the stored tensors and the weights that they stand for. `benchmarks.weight_formats`
checks these packers against the formats' own libraries.
"""

import itertools
import json
import math
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support.families import edit_config, edit_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits, order=None):
    """Along the last dimension, lowest bits first."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or slice(None)].long() << bits * torch.arange(count)).sum(-1).int()


def integers(shape, bits=4, group=32, symmetric=False, shuffled=False):
    """As GPTQ's activation order does, a shuffle is the same for all layers that share their inputs."""
    groups = torch.arange(shape[1]) // (group or shape[1])
    if shuffled:
        groups = groups[torch.randperm(shape[1], generator=torch.Generator().manual_seed(shuffled))]
    grid, middle = (shape[0], int(groups.max()) + 1), 2 ** (bits - 1)
    # Some tools write negative scales.
    scales = ((torch.rand(grid) + 0.5) * torch.randn(grid).sign() * 0.15 / middle).half()
    zeros = torch.full(grid, middle) if symmetric else torch.randint(2**bits, grid)
    codes = torch.randint(2**bits, shape)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def pack_quantized(shape, bits=4, symmetric=False, shuffled=False, **settings):
    codes, scales, zeros, groups, weight = integers(
        shape, bits, symmetric=symmetric, shuffled=shuffled, **settings
    )
    stored = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    stored |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return stored | ({"weight_g_idx": groups} if shuffled else {}), weight


def int_quantized(shape):
    codes, scales, _, _, weight = integers(shape, 8, None, symmetric=True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, weight


def awq(shape):
    codes, scales, zeros, _, weight = integers(shape)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, weight


def gptq(shape, bits=4, v2=False, **settings):
    codes, scales, zeros, groups, weight = integers(shape, bits, **settings)
    qzeros = words(zeros.T, bits) - (0 if v2 else words(torch.ones(32 // bits), bits))
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, weight


def fp4(shape, scales):
    codes = torch.randint(16, shape)
    weight = E2M1[codes] * scales.float().repeat_interleave(shape[-1] // scales.shape[-1], -1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), weight


def nvfp4(shape, modelopt=False):
    # Down to E4M3's subnormals.
    scales = (2 ** (15 * torch.rand(shape[0], shape[1] // 16) - 8)).to(torch.float8_e4m3fn)
    (pairs, weight), divisor = fp4(shape, scales), 600 + 400 * torch.rand(1)
    if modelopt:
        stored = {"weight": pairs, "weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(0.1)}
    else:
        stored = {"weight_packed": pairs, "weight_global_scale": divisor, "input_global_scale": torch.ones(1)}
    return stored | {"weight_scale": scales}, weight / divisor


def mxfp4(shape, keys=("weight_packed", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    exponents = torch.randint(-6, -3, (*shape[:-1], shape[-1] // 32))
    pairs, weight = fp4(shape, 2.0**exponents)
    return {keys[0]: pairs.view(dtypes[0]), keys[1]: (127 + exponents).byte().view(dtypes[1])}, weight


def fp8(shape, block=None, key="weight_scale", dtype=torch.float32):
    block = block or (1, shape[1])
    scales = 2.0 ** torch.randint(
        -10, -7, [-(-size // each) for size, each in zip(shape, block, strict=True)]
    )
    codes = (40 * torch.randn(shape)).to(torch.float8_e4m3fn)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    return {"weight": codes, key: scales.to(dtype)}, codes.float() * spread


def compressed(*schemes):
    keys = ("type", "num_bits", "strategy", "group_size")
    groups = {
        f"group_{n}": {"weights": dict(zip(keys, each, strict=False))} for n, each in enumerate(schemes)
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups}


INT4, NVFP4 = ("int", 4, "group", 32), ("float", 4, "tensor_group", 16)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
V4_EXPERTS = partial(mxfp4, keys=("weight", "scale"), dtypes=(torch.int8, torch.float8_e8m0fnu))
# The config's settings, and a packer for the modules whose names hold each word. The first that fits counts.
SCHEMES = {
    "W4A16": (compressed(("int", 4, "group", 64)), {"": partial(pack_quantized, symmetric=True, group=64)}),
    "W4A16 with zero points": (compressed(INT4), {"": pack_quantized}),
    "W4A16 by channel": (compressed(("int", 4, "channel")), {"": partial(pack_quantized, group=None)}),
    "W4A16 in activation order": (compressed(INT4), {"": partial(pack_quantized, shuffled=1)}),
    "W8A16": (compressed(("int", 8, "group", 32)), {"": partial(pack_quantized, bits=8)}),
    "W8A8": (compressed(("int", 8, "channel")), {"": int_quantized}),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, {"": awq}),
    "GPTQ": (GPTQ, {"": gptq}),
    "GPTQ v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, {"": partial(gptq, v2=True)}),
    "GPTQ in activation order": (GPTQ, {"": partial(gptq, shuffled=1)}),
    "GPTQ, mixed": (
        GPTQ,
        {"k_proj": partial(gptq, bits=8), "up_proj": partial(gptq, shuffled=2), "v_proj": None, "": gptq},
    ),
    "AutoRound": (
        AUTO_ROUND | {"extra_config": {"k_proj": {"bits": 8}, "v_proj": {"bits": 16, "data_type": "fp"}}},
        {"k_proj": partial(gptq, bits=8), "v_proj": None, "": gptq},
    ),
    "NVFP4": (compressed(NVFP4), {"": nvfp4}),
    "NVFP4 by ModelOpt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"o_proj": fp8, "": partial(nvfp4, modelopt=True)},
    ),
    "MXFP4": (compressed(("float", 4, "group", 32)), {"": mxfp4}),
    "compressed-tensors, mixed": (
        compressed(INT4, NVFP4, ("float", 8, "channel")),
        {"q_proj": fp8, "k_proj": None, "mlp": nvfp4, "": pack_quantized},
    ),
    "FP8 in blocks": (
        {"quant_method": "fp8", "weight_block_size": [24, 32]},
        {"": partial(fp8, block=(24, 32), key="weight_scale_inv")},
    ),
    "DeepSeek-V4": (
        {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        {".experts.": V4_EXPERTS, "": partial(fp8, block=(32, 32), key="scale", dtype=torch.float8_e8m0fnu)},
    ),
    "gpt-oss": ({"quant_method": "mxfp4"}, {"": None}),
}
PROJECTIONS = ("_proj", "_mqa", "_qkv", "lm_head", ".w1", ".w2", ".w3", ".wq_a", ".wq_b", ".wo_a", ".wo_b")


def quantized_copy(folder, scheme, endings=PROJECTIONS):
    """Returns a new folder. The weights in `folder` become those that it stands for."""
    settings, packers = SCHEMES[scheme]
    torch.manual_seed(0)
    packed, plain = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        packer = next(packer for word, packer in packers.items() if word in module)
        if scheme == "gpt-oss" and tensor.ndim == 3:
            stored, weight = mxfp4(tensor.mT.shape, ("blocks", "scales"))
            stored["blocks"], plain[name] = stored["blocks"].unflatten(-1, (-1, 16)), weight.mT
            packed |= {f"{name}_{key}": each for key, each in stored.items()}
        elif packer and tensor.ndim == 2 and module.endswith(endings):
            stored, plain[name] = packer(tensor.shape)
            packed |= {f"{module}.{key}": each for key, each in stored.items()}
        else:
            packed[name] = tensor
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-packed"))
    edit_tensors(folder, lambda tensors: tensors | plain)
    edit_tensors(copy, lambda _: packed)
    edit_config(copy, quantization_config=settings)
    return copy


def hollow_awq(folder):
    """Rewrite the projections of a checkpoint whose files are holes, one tensor in each, as AWQ in groups of 128."""
    for path in Path(folder).glob("*_proj*.safetensors"):
        with safe_open(path, "pt") as file:
            [name] = file.keys()
            *experts, outputs, inputs = file.get_slice(name).get_shape()
        modules = [name.removesuffix(".weight")]
        if experts:
            root, _, stacked = name.rpartition(".")
            parts = stacked.removesuffix("_proj").split("_")
            modules = [f"{root}.{expert}.{part}_proj" for expert in range(*experts) for part in parts]
            outputs //= len(parts)
        tensors = {"qweight": ("I32", inputs, outputs // 8), "qzeros": ("I32", inputs // 128, outputs // 8)}
        tensors["scales"] = ("F16", inputs // 128, outputs)
        header, size = {}, 0
        for module, (key, (dtype, *shape)) in itertools.product(modules, tensors.items()):
            start, size = size, size + math.prod(shape) * int(dtype[1:]) // 8
            header[f"{module}.{key}"] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(path, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + size)
    edit_config(Path(folder), quantization_config={"quant_method": "awq", "group_size": 128})
