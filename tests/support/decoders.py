"""Tiny random checkpoints of the native families, and batches to feed them."""

import itertools
import json
import random

import torch
from safetensors.torch import load_file, save_file

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.models.loader import load_model

BLOCK_SIZE = 4
BLOCKS_PER_REQUEST = 16
MAX_NUM_SEQS = 4
TINY = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}


def save_tiny(folder, family, **settings):
    """Returns transformers' model. Every weight is random, norms and biases too, so that each one matters."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | settings)).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.save_pretrained(folder)
    return model


def update_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def save_as_fp8(folder, layout):
    """Rewrite a checkpoint with scales by tensor, channel or block. Returns transformers' model of the result."""
    from transformers import AutoModelForCausalLM

    file = folder / "model.safetensors"
    plain = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        shape = plain[name].shape
        block = {"tensor": shape, "channel": (1, shape[1]), "block": (24, 32)}[layout]
        scales = torch.nn.functional.max_pool2d(plain[name].abs()[None], block, ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
        stored[name] = (plain[name] / spread).to(torch.float8_e4m3fn)
        plain[name] = stored[name].float() * spread
        suffix = "_scale_inv" if layout == "block" else "_scale"
        stored[name + suffix] = scales.squeeze() if layout == "tensor" else scales
    save_file(plain, folder / "plain.safetensors")
    (folder / "plain.safetensors").replace(file)
    model = AutoModelForCausalLM.from_pretrained(folder)
    file.unlink()
    save_file(stored, file)
    channels = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    settings = {
        "tensor": {"quant_method": "fp8"},
        "channel": {"quant_method": "compressed-tensors", "config_groups": {"group_0": channels}},
        "block": {"quant_method": "fp8", "weight_block_size": [24, 32]},
    }
    update_config(folder, quantization_config=settings[layout])
    return model


def load(folder, device="cpu", dtype=torch.float32, loader=load_model, hf_overrides=None, **options):
    options = LoadOptions(
        torch.device(device), dtype, **{"max_model_len": BLOCK_SIZE * BLOCKS_PER_REQUEST} | options
    )
    model = loader(Checkpoint.find(str(folder), hf_overrides=hf_overrides), options)
    model.allocate_cache(1 + MAX_NUM_SEQS * BLOCKS_PER_REQUEST, BLOCK_SIZE)
    if model.traits.slot_size:
        model.allocate_states(MAX_NUM_SEQS, 24)
    return model


def make_batch(runs, padding=0, device="cpu", block_size=BLOCK_SIZE, blocks_per_request=BLOCKS_PER_REQUEST):
    """`runs` is a list of (request index, first position, tokens). Each index owns a slot and scattered blocks."""
    blocks = random.Random(0).sample(
        range(1, 1 + MAX_NUM_SEQS * blocks_per_request), MAX_NUM_SEQS * blocks_per_request
    )
    table = [
        blocks[req_index * blocks_per_request : (req_index + 1) * blocks_per_request]
        for req_index in range(MAX_NUM_SEQS)
    ]
    positions = [
        (req_index, first + offset) for req_index, first, tokens in runs for offset in range(len(tokens))
    ]
    starts = [0, *itertools.accumulate(len(tokens) for _, _, tokens in runs)]
    spare_requests = min(padding, MAX_NUM_SEQS - len(runs))
    fields = (
        [token for _, _, tokens in runs for token in tokens] + [0] * padding,
        [position for _, position in positions] + [0] * padding,
        [table[req_index][at // block_size] * block_size + at % block_size for req_index, at in positions]
        + [0] * padding,
        starts + starts[-1:] * spare_requests,
        [req_index for req_index, _, _ in runs] + [0] * spare_requests,
        [[*row, req_index, 0] for req_index, row in enumerate(table)],
    )
    return Batch(*(torch.tensor(field, dtype=torch.int32, device=device) for field in fields))


def served_logits(model, texts, device="cpu"):
    """Each text's logits, computed as a server would: in uneven chunks, with padding and rejected drafts."""
    rng = random.Random(1)
    logits = [[] for _ in texts]
    while active := [req_index for req_index, text in enumerate(texts) if len(logits[req_index]) < len(text)]:
        kept = [
            texts[req_index][len(logits[req_index]) :][: rng.choice([1, 1, 5, 19])] for req_index in active
        ]
        runs = [
            (req_index, len(logits[req_index]), tokens + [7] * rng.randrange(3))
            for req_index, tokens in zip(active, kept, strict=True)
        ]
        batch = make_batch(runs, rng.randrange(4), device)
        output = model.logits(model.forward(batch)).float().cpu()
        for req_index, tokens, start in zip(active, kept, batch.query_start_loc.tolist(), strict=False):
            logits[req_index] += output[start : start + len(tokens)]
    return torch.stack([row for rows in logits for row in rows])


def reference_logits(model, texts):
    with torch.no_grad():
        return torch.cat([model(torch.tensor([text])).logits[0] for text in texts])


def random_texts(lengths=(41, 9, 23)):
    rng = random.Random(2)
    return [[rng.randrange(TINY["vocab_size"]) for _ in range(length)] for length in lengths]
