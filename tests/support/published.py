"""The configs and tensors of large published checkpoints, by their own names, dtypes and keys."""

import copy
import json
import math
import re
from collections import defaultdict

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import save_tokenizer
from tests.support.families import save, tiny_model
from tests.support.tokenizer import build_deepseek_tokenizer
from tests.support.weight_formats import quantized_copy

V4_FLASH = {
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "max_position_embeddings": 1048576,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
}
V4_TINY = V4_FLASH | {
    "vocab_size": 384,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128, 0],
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "hc_sinkhorn_iters": 2,
    "quantization_config": V4_FLASH["quantization_config"] | {"weight_block_size": [32, 32]},
}
R1 = {
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 61,
    "n_routed_experts": 256,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
"""Its other sizes are transformers' defaults."""
V32 = R1 | {"model_type": "deepseek_v32"}
_BYTES = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2}


def v4_tensors(config):
    """(dtype, *shape) by name, with the MTP head."""
    hidden, vocabulary, streams = config["hidden_size"], config["vocab_size"], config["hc_mult"]
    ending = {"norm.weight": ("BF16", hidden)} | _hyper_connection("hc_head", streams, 1, config)
    head = _v4_layer(config, config["num_hidden_layers"]) | ending
    for side in "eh":
        head |= {f"{side}norm.weight": ("BF16", hidden)} | _fp8(f"{side}_proj", hidden, hidden, config)
    tensors = ending | {f"{name}.weight": ("BF16", vocabulary, hidden) for name in ("embed", "head")}
    for index in range(config["num_hidden_layers"]):
        tensors |= _below(f"layers.{index}", _v4_layer(config, index))
    return tensors | _below("mtp.0", head)


def _v4_layer(config, index):
    hidden, inner, experts = (
        config["hidden_size"],
        config["moe_intermediate_size"],
        config["n_routed_experts"],
    )
    tensors = _below("attn", _v4_attention(config, config["compress_ratios"][index]))
    for part in ("attn", "ffn"):
        tensors[f"{part}_norm.weight"] = ("BF16", hidden)
        tensors |= _hyper_connection(f"hc_{part}", (2 + config["hc_mult"]) * config["hc_mult"], 3, config)
    tensors["ffn.gate.weight"] = ("BF16", experts, hidden)
    if index < config["num_hash_layers"]:
        tensors["ffn.gate.tid2eid"] = ("I64", config["vocab_size"], config["num_experts_per_tok"])
    else:
        tensors["ffn.gate.bias"] = ("F32", experts)
    for name, outputs, inputs in (("w1", inner, hidden), ("w2", hidden, inner), ("w3", inner, hidden)):
        tensors |= _fp8(f"ffn.shared_experts.{name}", outputs, inputs, config)
        fp4 = {"weight": ("I8", outputs, inputs // 2), "scale": ("F8_E8M0", outputs, inputs // 32)}
        for expert in range(experts):
            tensors |= _below(f"ffn.experts.{expert}.{name}", fp4)
    return tensors


def _v4_attention(config, ratio):
    hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    latent, grouped = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    tensors = {
        "attn_sink": ("F32", heads),
        "q_norm.weight": ("BF16", latent),
        "kv_norm.weight": ("BF16", size),
    }
    matrices = {"wq_a": (latent, hidden), "wq_b": (heads * size, latent), "wkv": (size, hidden)}
    matrices |= {"wo_a": (grouped, heads * size // config["o_groups"]), "wo_b": (hidden, grouped)}
    compressors = {"compressor": size} if ratio else {}
    if ratio == 4:
        compressors["indexer.compressor"] = config["index_head_dim"]
        matrices["indexer.wq_b"] = (config["index_n_heads"] * config["index_head_dim"], latent)
        tensors["indexer.weights_proj.weight"] = ("BF16", config["index_n_heads"], hidden)
    for name, shape in matrices.items():
        tensors |= _fp8(name, *shape, config)
    for name, entry in compressors.items():
        width = 2 * entry if ratio == 4 else entry
        projections = dict.fromkeys(("wkv.weight", "wgate.weight"), ("BF16", width, hidden))
        tensors |= _below(name, projections | {"ape": ("F32", ratio, width), "norm.weight": ("BF16", entry)})
    return tensors


def _hyper_connection(name, outputs, scales, config):
    inputs = config["hc_mult"] * config["hidden_size"]
    return {
        f"{name}_fn": ("F32", outputs, inputs),
        f"{name}_base": ("F32", outputs),
        f"{name}_scale": ("F32", scales),
    }


def _fp8(module, outputs, inputs, config):
    block = config["quantization_config"]["weight_block_size"][0]
    scales = ("F8_E8M0", -(-outputs // block), -(-inputs // block))
    return _below(module, {"weight": ("F8_E4M3", outputs, inputs), "scale": scales})


def _below(module, tensors):
    return {f"{module}.{name}": each for name, each in tensors.items()}


def v3_tensors(config):
    """As `v4_tensors`, for R1 and V3.2. The MTP head is one more layer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    depth, tensors = config["num_hidden_layers"], {}
    with torch.device("meta"):
        deeper = AutoConfig.for_model(**copy.deepcopy(config) | {"num_hidden_layers": depth + 1})
        shapes = {
            name: each.shape for name, each in AutoModelForCausalLM.from_config(deeper).state_dict().items()
        }
    head, hidden = f"model.layers.{depth}", deeper.hidden_size
    shapes |= {f"{head}.{name}.weight": [hidden] for name in ("enorm", "hnorm", "shared_head.norm")}
    for name, shape in shapes.items():
        module, matrices = name.removesuffix(".weight"), {}
        if len(shape) == 3:
            root, _, stacked = name.rpartition(".")
            parts = stacked.removesuffix("_proj").split("_")
            each = shape[1] // len(parts), shape[2]
            matrices = {f"{root}.{expert}.{part}_proj": each for expert in range(shape[0]) for part in parts}
        elif len(shape) == 2 and not module.endswith(("embed_tokens", "lm_head", "gate", "weights_proj")):
            matrices = {module: shape}
        else:
            tensors[name] = ("BF16", *shape)
        for module, (outputs, inputs) in matrices.items():
            tensors[f"{module}.weight"] = ("F8_E4M3", outputs, inputs)
            tensors[f"{module}.weight_scale_inv"] = ("F32", -(-outputs // 128), -(-inputs // 128))
    return tensors | {f"{head}.eh_proj.weight": ("BF16", hidden, 2 * hidden)}


def gpt_oss_tensors(config):
    """For a transformers config, whose defaults are gpt-oss-120b's."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    tensors = {}
    for name, parameter in parameters:
        if parameter.ndim < 3:
            tensors[name] = ("BF16", *parameter.shape)
        else:
            experts, inputs, outputs = parameter.shape
            grid = (experts, outputs, inputs // 32)
            tensors |= {f"{name}_blocks": ("U8", *grid, 16), f"{name}_scales": ("U8", *grid)}
    return tensors


def save_hollow_gpt_oss(folder, **settings):
    """At the sizes of gpt-oss-120b, but for `settings`."""
    from transformers import AutoConfig

    config = AutoConfig.for_model("gpt_oss", quantization_config={"quant_method": "mxfp4"}, **settings)
    return save_holes(folder, config.to_dict(), gpt_oss_tensors(config))


def save_gpt_oss(folder, floats_folder, **settings):
    """A tiny one with MXFP4 experts, and the same weights as floats. Returns transformers' model of them."""
    from transformers import AutoModelForCausalLM

    # The limit is low enough to be reached.
    model = tiny_model("gpt_oss", **{"intermediate_size": 96, "swiglu_limit": 1.5} | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.normal_(0, 0.3)
    quantized_copy(save(model, floats_folder), "gpt-oss").rename(folder)
    return AutoModelForCausalLM.from_pretrained(floats_folder).requires_grad_(False)


def save_v4(folder, config=V4_TINY):
    """With random weights, and like the original with no chat template."""
    torch.manual_seed(0)
    makers = {
        "I64": lambda shape: torch.rand(shape[0], config["n_routed_experts"]).topk(shape[1]).indices,
        "F32": lambda shape: 0.2 * torch.randn(shape),
        "BF16": lambda shape: (0.2 * torch.randn(shape) + (len(shape) == 1)).bfloat16(),
        "I8": lambda shape: torch.randint(-128, 128, shape, dtype=torch.int8),
        "F8_E4M3": lambda shape: (3 * torch.randn(shape)).to(torch.float8_e4m3fn),
        "F8_E8M0": lambda shape: (2.0 ** torch.randint(-6, -3, shape)).to(torch.float8_e8m0fnu),
    }
    folder.mkdir(exist_ok=True)
    tensors = {name: makers[dtype](shape) for name, (dtype, *shape) in v4_tensors(config).items()}
    save_file(tensors, folder / "model.safetensors")
    tokenizer, end = build_deepseek_tokenizer(), "<｜end▁of▁sentence｜>"
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": tokenizer.token_to_id(end)}))
    return str(folder)


def save_holes(folder, config, tensors):
    """A checkpoint that takes no disk, with a file for each layer."""
    folder.mkdir(exist_ok=True)
    save_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    headers, sizes = defaultdict(dict), defaultdict(int)
    for name, (dtype, *shape) in sorted(tensors.items(), key=lambda each: -_BYTES.get(each[1][0], 1)):
        file = re.match(r"\D*\d*", name)[0]
        start, sizes[file] = sizes[file], sizes[file] + math.prod(shape) * _BYTES.get(dtype, 1)
        headers[file][name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, sizes[file]]}
    for file, header in headers.items():
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / f"{file}.safetensors", "wb") as sink:
            sink.write(len(text).to_bytes(8, "little") + text)
            sink.truncate(8 + len(text) + sizes[file])
    return str(folder)
