"""Trains small drafters on a small dense model's own replies, and saves each as OUTPUT/KIND.

    python -m benchmarks.train_drafters MODEL OUTPUT [--kinds dflash]

They are built from transformers' layers and share no code with the engine, so the acceptance that
`benchmarks.drafter_acceptance` then measures shows that the engine wires them as they were trained. DSpark goes on
from DFlash's backbone, which is therefore trained with it.
"""

import argparse
import random
import time
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.train_drafters.blocks import DFlash, DSpark
from benchmarks.train_drafters.heads import Eagle3, Mtp
from benchmarks.train_drafters.texts import gather_texts
from thinkgate.engine.checkpoint import Checkpoint

SHARES = {"mtp": 1 / 4, "eagle3": 1 / 4, "dflash": 1, "dspark": 1 / 3}
"""Of `--steps`."""


def train(drafter, texts, steps):
    drafter.requires_grad_(True)
    optimizer = torch.optim.AdamW(drafter.parameters(), betas=(0.9, 0.95), fused=True)
    rate = 0.4 / drafter.matrix.shape[1]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    rng, recent = random.Random(0), []
    for step in range(1, steps + 1):
        loss = drafter.loss(rng.choice(texts))
        loss.backward()
        nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        recent.append(loss.item())
        if step % 250 == 0:
            print(f"{type(drafter).__name__}, step {step}: loss {sum(recent[-250:]) / 250:.3f}", flush=True)


def drafters(kinds, hf_model, ids):
    """Each is made once the one before it has been trained."""
    for kind, head in (("mtp", Mtp), ("eagle3", Eagle3)):
        if kind in kinds:
            yield kind, head(hf_model, ids)
    if {"dflash", "dspark"} & set(kinds):
        yield "dflash", (dflash := DFlash(hf_model, ids))
        if "dspark" in kinds:
            yield "dspark", DSpark(dflash)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a small Llama, Qwen2 or Qwen3 with a chat template")
    parser.add_argument("output", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--replies", type=int, default=256)
    parser.add_argument(
        "--steps", type=int, default=2000, help="for DFlash, of one reply each; the others take fewer"
    )
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        torch.set_default_device(arguments.device)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)

    source = Checkpoint.find(arguments.model).folder
    hf_model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    texts, ids = gather_texts(hf_model, AutoTokenizer.from_pretrained(source), arguments.replies)
    print(
        f"{len(texts)} replies over {len(ids)} tokens, after {time.process_time():.0f} s of CPU", flush=True
    )
    for kind, drafter in drafters(arguments.kinds, hf_model, ids):
        train(drafter, texts, round(arguments.steps * SHARES[kind]))
        drafter.save(source, arguments.output / kind)
        print(f"Wrote {arguments.output / kind} after {time.process_time():.0f} s of CPU.", flush=True)


if __name__ == "__main__":
    main()
