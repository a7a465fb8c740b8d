"""A target and a draft with random weights that agree as a real pair does, and a tokenizer as large as the real one.

Both have the same embedding and output matrix, repeated across the target's width, so without their layers they
would agree on every token. The draft's layers add next to nothing. The target's embedding is scaled until its
layers add just enough to bring the agreement down to AGREEMENT.
"""

import itertools
import json
import string

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import save_tokenizer
from tests.support.gpus import QWEN3_06B, QWEN3_8B, block_drafter
from tests.support.tokenizer import WORDS, build_tokenizer

AGREEMENT = 0.75
"""The mean overlap of the two distributions, at temperature 0.6 with the best 20 tokens."""
LOGIT_SPREAD = 5.0
"""Their standard deviation. With it the best token has about 0.6 of the probability."""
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
    shapes = (QWEN3_8B, QWEN3_06B) if device == "cuda" else (SMALL, SMALL | {"hidden_size": 32})
    words = (
        "".join(each) for size in (2, 3, 4) for each in itertools.product(string.ascii_lowercase, repeat=size)
    )
    tokenizer = build_tokenizer(words=(*WORDS, *itertools.islice(words, shapes[0]["vocab_size"] - 400)))
    torch.manual_seed(0)
    end = tokenizer.token_to_id("<|im_end|>")
    with torch.device(device):
        models = {
            folder: AutoModelForCausalLM.from_config(
                AutoConfig.for_model("qwen3", eos_token_id=end, **shape | {"tie_word_embeddings": False}),
                dtype=torch.bfloat16,
            )
            for folder, shape in zip((target, draft), shapes, strict=True)
        }
    make_agree(*models.values())
    if block_kind:
        del models[draft]
        save_random_block_drafter(draft, *block_drafter(block_kind, shapes[0]), device)
    for folder, model in models.items():
        model.save_pretrained(folder)
        save_tokenizer(folder, tokenizer)
        (folder / "chat_template.jinja").write_text(TEMPLATE)


@torch.inference_mode()
def make_agree(target, draft):
    embedding, head = (torch.randn_like(draft.lm_head.weight) for _ in range(2))
    head *= LOGIT_SPREAD / head.shape[1] ** 0.5
    repeats = target.config.hidden_size // draft.config.hidden_size
    draft.model.embed_tokens.weight.copy_(1000 * embedding)
    draft.lm_head.weight.copy_(head)
    target.lm_head.weight.copy_(head.repeat(1, repeats) / repeats)
    text = torch.randint(len(head), (2, 256), device=head.device)
    drafted, low, high = sampled_distribution(draft, text), 1e-4, 1e4
    for _ in range(12):
        scale = (low * high) ** 0.5
        target.model.embed_tokens.weight.copy_((scale * embedding).repeat(1, repeats))
        overlap = sampled_distribution(target, text).minimum(drafted).sum(-1).mean()
        low, high = (scale, high) if overlap < AGREEMENT else (low, scale)


def sampled_distribution(model, text):
    logits = model(text, use_cache=False).logits.float() / 0.6
    return logits.masked_fill(logits < logits.topk(20).values[..., -1:], -torch.inf).softmax(-1)


def save_random_block_drafter(folder, config, shapes, device):
    tensors = {
        name: torch.randn(shape, dtype=torch.bfloat16, device=device) / 50 for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(
        {name: tensor + ("norm" in name) for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
