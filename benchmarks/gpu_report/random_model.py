"""A target and a draft with random weights, and a made-up tokenizer as large as the real one."""

import itertools
import json
import string

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import save_tokenizer
from tests.support.gpus import QWEN3_06B, QWEN3_8B, block_drafter
from tests.support.tokenizer import WORDS, build_tokenizer

SMALL = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def save_random_pair(target, draft, device, block_kind=None):
    """`block_kind` makes the draft a block drafter."""
    shapes = (QWEN3_8B, QWEN3_06B) if device == "cuda" else (SMALL, SMALL)
    words = (
        "".join(each) for size in (2, 3, 4) for each in itertools.product(string.ascii_lowercase, repeat=size)
    )
    tokenizer = build_tokenizer(words=(*WORDS, *itertools.islice(words, shapes[0]["vocab_size"] - 400)))
    torch.manual_seed(0)
    if block_kind:
        save_random_block_drafter(draft, *block_drafter(block_kind, shapes[0]), device)
    for folder, shape in zip((target,) if block_kind else (target, draft), shapes, strict=False):
        config = AutoConfig.for_model("qwen3", eos_token_id=tokenizer.token_to_id("<|im_end|>"), **shape)
        with torch.device(device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        save_tokenizer(folder, tokenizer)
        (folder / "chat_template.jinja").write_text(TEMPLATE)


def save_random_block_drafter(folder, config, shapes, device):
    tensors = {
        name: torch.randn(shape, dtype=torch.bfloat16, device=device) / 50 for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(
        {name: tensor + ("norm" in name) for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
