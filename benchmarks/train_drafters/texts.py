"""The training data: the target's own replies, with its hidden states."""

import random
from dataclasses import dataclass

import torch
from torch.nn import functional

TOPICS = ["tides", "bread", "chess", "bridges", "owls", "glass", "maps", "rain", "trains", "salt", "clocks"]
REQUESTS = [
    "Explain {} to a child.",
    "What is there to know about {}?",
    "Think about {} and say what matters most.",
    "Invent a hero who likes {}.",
    "Extract the invoice for {}.",
    "Classify this ticket: my order of {} is late.",
    "Describe {} in JSON.",
]
REPLY_TOKENS = 256
TOP_K, TEMPERATURE = 20, 0.6


@dataclass(frozen=True)
class Text:
    tokens: torch.Tensor
    reply_start: int
    final: torch.Tensor
    """The target's normed state at each position."""
    aux_states: torch.Tensor


def aux_layers(config):
    return [1, config.num_hidden_layers // 2, config.num_hidden_layers - 1]


@torch.no_grad()
def sample_replies(hf_model, tokenizer, ids, count, rng):
    """Over the tokens `ids` alone, since a small model spends most of its time on the output matrix."""
    chats = [
        [{"role": "user", "content": rng.choice(REQUESTS).format(rng.choice(TOPICS))}] for _ in range(count)
    ]
    rendered = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(
        rendered, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt"
    )
    tokens, mask, cache, matrix = batch.input_ids, batch.attention_mask, None, hf_model.lm_head.weight[ids]
    fresh, prompt_length, likely = tokens, tokens.shape[1], set()
    for _ in range(REPLY_TOKENS):
        positions = (mask.cumsum(1) - 1).clamp_min(0)[:, -fresh.shape[1] :]
        output = hf_model.model(fresh, mask, positions, cache)
        logits, indices = (output[0][:, -1] @ matrix.T).topk(TOP_K)
        probabilities = (logits / TEMPERATURE).softmax(-1)
        likely.update(ids[indices[probabilities > 1e-3]].tolist())
        fresh, cache = ids[indices.gather(1, probabilities.multinomial(1))], output[1]
        tokens, mask = torch.cat([tokens, fresh], 1), functional.pad(mask, (0, 1), value=1)
    replies = []
    for row, kept in zip(tokens.tolist(), mask.sum(1).tolist(), strict=True):
        end = [*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id, prompt_length) + 1
        replies.append((torch.tensor(row[-kept:][: end - len(row) + kept]), kept - REPLY_TOKENS))
    return replies, likely


@torch.no_grad()
def gather_texts(hf_model, tokenizer, count):
    rng, size = random.Random(0), 32
    replies, likely = sample_replies(hf_model, tokenizer, torch.arange(hf_model.config.vocab_size), size, rng)
    ids = torch.tensor(sorted(likely | {tokenizer.eos_token_id}))
    while len(replies) < count:
        replies += sample_replies(hf_model, tokenizer, ids, size, rng)[0]
    texts = []
    for tokens, start in replies:
        output = hf_model.model(tokens[None], output_hidden_states=True, use_cache=False)
        aux_states = torch.cat([output.hidden_states[layer] for layer in aux_layers(hf_model.config)], -1)
        texts.append(Text(tokens[None], start, output.last_hidden_state, aux_states))
    return texts, ids
