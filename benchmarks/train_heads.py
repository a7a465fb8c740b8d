"""Trains a small MTP head and a small EAGLE-3 head on a small dense model's own replies, on one CPU core.

    python -m benchmarks.train_heads MODEL OUTPUT

OUTPUT/mtp is the model with the head in DeepSeek-V3's layout, and OUTPUT/eagle3 is a head as speculators
saves them. They are built from transformers' layers and share no code with the engine, so the acceptance that
`benchmarks.head_acceptance` then measures shows that the engine wires them as they were trained.
"""

import argparse
import copy
import json
import random
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from thinkgate.engine.checkpoint import Checkpoint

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


class Mtp(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.block = copy.deepcopy(model.layers[-1])
        self.enorm, self.hnorm, self.norm = (copy.deepcopy(model.norm) for _ in range(3))
        self.eh_proj = nn.Linear(2 * model.config.hidden_size, model.config.hidden_size, bias=False)
        nn.init.ones_(self.enorm.weight)
        nn.init.ones_(self.hnorm.weight)

    def project(self, text):
        return text.final

    def forward(self, embeddings, states, rope):
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], -1))
        normed = self.norm(self.block(joined, position_embeddings=rope))
        return normed, normed


class Eagle3(nn.Module):
    def __init__(self, model):
        super().__init__()
        hidden_size = model.config.hidden_size
        self.block, self.norm = copy.deepcopy(model.layers[-1]), copy.deepcopy(model.norm)
        self.block.hidden_norm = copy.deepcopy(self.block.input_layernorm)
        self.fc = nn.Linear(3 * hidden_size, hidden_size, bias=False)
        for name in ("q_proj", "k_proj", "v_proj"):
            old = getattr(self.block.self_attn, name)
            setattr(
                self.block.self_attn, name, nn.Linear(2 * hidden_size, old.out_features, old.bias is not None)
            )

    def project(self, text):
        return self.fc(text.aux_states)

    def forward(self, embeddings, states, rope):
        block = self.block
        joined = torch.cat([block.input_layernorm(embeddings), block.hidden_norm(states)], -1)
        states = states + block.self_attn(joined, position_embeddings=rope, attention_mask=None)[0]
        states = states + block.mlp(block.post_attention_layernorm(states))
        return self.norm(states), states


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


def losses(head, text, hf_model, matrix):
    """Against the target's distribution, for three drafts, each made from the state of the one before."""
    states = head.project(text)
    wanted = (text.final[0] @ matrix.T / TEMPERATURE).softmax(-1)
    for depth in (1, 2, 3):
        embeddings = hf_model.model.embed_tokens(text.tokens[:, depth:])
        rope = hf_model.model.rotary_emb(embeddings, torch.arange(embeddings.shape[1])[None])
        normed, states = head(embeddings, states[:, :-1], rope)
        logits = normed[0, text.reply_start - depth :] @ matrix.T
        yield functional.cross_entropy(logits / TEMPERATURE, wanted[text.reply_start :]) / depth


def train(head, texts, hf_model, matrix, steps):
    head.requires_grad_(True)
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), fused=True)
    rate = 0.4 / matrix.shape[1]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.05, cycle_momentum=False
    )
    rng, recent = random.Random(0), []
    for step in range(1, steps + 1):
        loss = sum(losses(head, rng.choice(texts), hf_model, matrix))
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        recent.append(loss.item())
        if step % 250 == 0:
            print(f"{type(head).__name__}, step {step}: loss {sum(recent[-250:]) / 250:.3f}", flush=True)
    return head.state_dict()


def save_mtp(tensors, source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    root = f"model.layers.{config['num_hidden_layers']}."
    names = {name: name.removeprefix("block.") for name in tensors} | {
        "norm.weight": "shared_head.norm.weight"
    }
    save_file(
        {root + names[name]: tensor for name, tensor in tensors.items()}, folder / "model-mtp.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}, indent=2))
    if (path := folder / "model.safetensors.index.json").exists():
        index = json.loads(path.read_text())
        index["weight_map"] |= {root + name: "model-mtp.safetensors" for name in names.values()}
        path.write_text(json.dumps(index, indent=2))


def save_eagle3(tensors, config, matrix, ids, folder):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name.replace("block.", "layers.0."): tensor for name, tensor in tensors.items()}
    tensors |= {"lm_head.weight": matrix, "d2t": ids - torch.arange(len(ids))}
    save_file(tensors, folder / "model.safetensors")
    document = {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": len(ids),
        "norm_before_residual": False,
        "eagle_aux_hidden_state_layer_ids": aux_layers(config),
        "transformer_layer_config": config.to_dict() | {"num_hidden_layers": 1},
    }
    (folder / "config.json").write_text(json.dumps(document, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a small Llama, Qwen2 or Qwen3 with a chat template")
    parser.add_argument("output", type=Path)
    parser.add_argument("--replies", type=int, default=128)
    parser.add_argument("--steps", type=int, default=500, help="for each head, of one reply each")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        torch.set_default_device(arguments.device)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)

    source = Checkpoint.find(arguments.model).folder
    hf_model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    texts, ids = gather_texts(hf_model, AutoTokenizer.from_pretrained(source), arguments.replies)
    print(
        f"{len(texts)} replies over {len(ids)} tokens, after {time.process_time():.0f} s of CPU", flush=True
    )
    matrix = hf_model.lm_head.weight[ids]
    mtp = train(Mtp(hf_model.model), texts, hf_model, matrix, arguments.steps)
    save_mtp(mtp, source, arguments.output / "mtp")
    eagle3 = train(Eagle3(hf_model.model), texts, hf_model, matrix, arguments.steps)
    save_eagle3(eagle3, hf_model.config, matrix, ids, arguments.output / "eagle3")
    print(
        f"Wrote {arguments.output}/mtp and {arguments.output}/eagle3 in {time.process_time():.0f} s of CPU."
    )


if __name__ == "__main__":
    main()
