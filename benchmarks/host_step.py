"""The host's time for one step, with a model that costs nothing.

    python -m benchmarks.host_step [--tokenizer MODEL] [--sequences 16 64 256] [--adaptive] [--profile JOB]

Each sequence writes a different text of about 1,000 tokens, as a thought or as a constrained answer. A draft model
proposes four tokens a step, each right with a probability of 0.7, and otherwise another that the mask allows. What a
GPU would run from a graph is timed apart and left out. With --adaptive, forced tokens, lookup and confidence are on.
"""

import argparse
import cProfile
import gc
import json
import random
import time
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from thinkgate.engine import ipc
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.modeling.base import LoadOptions, ModelTraits
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.spec_decode.draft_loop import DraftLoop
from thinkgate.engine.spec_decode.policy import DraftPlan
from thinkgate.engine.startup.assemble import LoadedModels, assemble
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import JsonSchema, StructuralTag
from thinkgate.reasoning.formats import Phase, find_format

FIELDS = {
    "line": "integer",
    "description": "string",
    "quantity": "integer",
    "unit_price": "number",
    "taxable": "boolean",
}
WORDS = "blue red large small steel paper widget bolt hinge cable of with for boxed spare left right".split()  # noqa: SIM905
JOBS = ("thinking", "schema", "a schema each", "structural tag")
DRAFTS, ACCEPTANCE, TOKENS, STAGGER = 4, 0.7, 1000, 10


def build_job(job, number):
    """Returns a sequence's constraint, its first phase and its text."""
    rng, fields = (
        random.Random(number),
        FIELDS | ({f"note{number}": "null"} if job == "a schema each" else {}),
    )
    values = {
        "integer": lambda: rng.randrange(1, 500),
        "string": lambda: " ".join(rng.choices(WORDS, k=rng.randint(2, 6))),
        "number": lambda: rng.randrange(9000) / 100,
        "boolean": lambda: rng.random() < 0.5,
        "null": lambda: None,
    }
    text = json.dumps([{name: values[kind]() for name, kind in fields.items()} for _ in range(60)])
    item = {"type": "object", "properties": {name: {"type": kind} for name, kind in fields.items()}}
    schema = {"type": "array", "items": item | {"required": list(fields), "additionalProperties": False}}
    if job == "structural tag":
        tag = {
            "type": "tag",
            "begin": "<a>",
            "content": {"type": "json_schema", "json_schema": schema},
            "end": "</a>",
        }
        return (
            StructuralTag(json.dumps({"type": "structural_tag", "format": tag})),
            Phase.ANSWER,
            "<a>" + text,
        )
    return JsonSchema(json.dumps(schema)), Phase.REASONING if job == "thinking" else Phase.ANSWER, text


class FreeModel:
    def __init__(self, width):
        self.traits = ModelTraits("free", width, 1)

    def allocate_cache(self, blocks, block_size):
        pass

    def forward(self, batch):
        return torch.zeros(len(batch.tokens), 1)

    def logits(self, hidden):
        return hidden.expand(-1, self.traits.vocab_size)

    def release(self, row):
        pass


class Device:
    """Stands in for the sampler's kernels, and counts the time that they and the models take.

    A request's top_k is the number of its text.
    """

    def __init__(self, texts, vocabulary):
        self.seconds, self._rng = 0.0, np.random.default_rng(0)
        self._texts = np.array([[0, *vocabulary.encode(text)[: TOKENS + 200]] for text in texts], np.int32)
        self._stand_bys = np.array(
            [vocabulary.encode(text)[0] for text in ("7", "x", " ", ",", '"', ":", "}", "{")]
        )

    def sample(self, logits, rows):
        return torch.from_numpy(self._texts[rows.top_k.numpy(), rows.positions.numpy()])

    def rank(self, logits, rows, width):
        right, masks = self.sample(logits, rows).numpy(), rows.mask_indices.numpy()
        options = np.column_stack([right, np.tile(self._stand_bys, (len(right), 1))])
        allowed = (rows.masks.numpy()[masks[:, None], options >> 5] >> (options & 31) & 1 > 0) | (
            masks[:, None] < 0
        )
        allowed[:, 1:] &= options[:, 1:] != right[:, None]
        allowed[:, 0] &= self._rng.random(len(right)) < ACCEPTANCE
        tokens = options[np.arange(len(right)), allowed.argmax(1)].astype(np.int32)
        return torch.from_numpy(tokens[:, None]), torch.full((len(right), 1), ACCEPTANCE)

    def timed(self, function):
        def run(*arguments):
            started = time.perf_counter() - self.seconds  # One graph may hold another's function.
            function(*arguments)
            self.seconds = time.perf_counter() - started

        return run


def build_core(vocabulary, compiler, sequences, device, adaptive):
    speculative = SpeculativeConfig("draft_model", None, None, DRAFTS, adaptive, forced_tokens=adaptive)
    config = EngineConfig("", max_num_seqs=sequences, speculative=speculative, reasoning=find_format("qwen3"))
    model, cpu = FreeModel(len(vocabulary)), torch.device("cpu")
    kernels = SimpleNamespace(sample=device.sample, rank=device.rank)
    with (
        patch("thinkgate.engine.execution.sampler.kernels_for", lambda _: kernels),
        patch("thinkgate.engine.spec_decode.ranker.kernels_for", lambda _: kernels),
        patch.object(ModelRunner, "_run", device.timed(ModelRunner._run)),
        patch.object(Sampler, "_run", device.timed(Sampler._run)),
        patch.object(DraftLoop, "_run", device.timed(DraftLoop._run)),
        patch.object(DraftLoop, "_run_next_round", device.timed(DraftLoop._run_next_round)),
    ):
        loaded = LoadedModels(model, model, LoadOptions(cpu, torch.float32, 2048), Platform(cpu))
        core = assemble(config, loaded, vocabulary, compiler, padded=True)
    # The costs are those of a GPU, which the policy cannot measure here.
    core.policy.choose, core.policy.record_step = lambda *_: DraftPlan(DRAFTS), lambda *_, **__: None
    return core


def measure(vocabulary, compiler, sequences, job, adaptive, profile=None):
    """Returns the milliseconds of a step, and the tokens that a sequence commits in one."""
    constraints, phases, texts = zip(*(build_job(job, number) for number in range(sequences)), strict=True)
    grammars, device = [compiler.compile(each).result() for each in constraints], Device(texts, vocabulary)
    core, times = build_core(vocabulary, compiler, sequences, device, adaptive), []
    gc.freeze()
    while len(times) < STAGGER or core.requests.sequences["0"].length < TOKENS:
        for number in range(len(times), sequences, STAGGER) if len(times) < STAGGER else ():
            sampling = SamplingParams(seed=number, top_k=number)
            core.requests.add(
                EngineCoreRequest(str(number), [0], 2000, sampling, constraints[number], phases[number])
            )
        core.requests.drain_inbox()
        if profile and len(times) == STAGGER:
            profile.enable()
        started = time.perf_counter() - device.seconds
        core.step(lambda *report: ipc.encode(report))
        times.append(time.perf_counter() - device.seconds - started)
    assert len(core.scheduler.running) == sequences, "a sequence ended early"
    assert not any(grammar.slow for grammar in grammars), "the masks left the engine's thread"
    return np.mean(times[STAGGER:]) * 1e3, TOKENS / len(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--adaptive", action="store_true")
    parser.add_argument("--profile", choices=JOBS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    vocabulary = Checkpoint.find(args.tokenizer, weights=False).vocabulary()
    compiler = Compiler(vocabulary, EngineConfig("").grammar)
    if args.profile:
        profile = cProfile.Profile()
        measure(vocabulary, compiler, args.sequences[0], args.profile, args.adaptive, profile)
        profile.print_stats("tottime")
    else:
        print("ms a step (tokens a step), by sequences", *args.sequences, sep=" | ")
        for job in args.jobs:
            cells = (measure(vocabulary, compiler, count, job, args.adaptive) for count in args.sequences)
            print(job, *(f"{ms:.2f} ({tokens:.2f})" for ms, tokens in cells), sep=" | ", flush=True)
    compiler.close()


if __name__ == "__main__":
    main()
