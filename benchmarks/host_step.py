"""The host's time for one step of constrained sequences, with a model that costs nothing.

    python -m benchmarks.host_step [--tokenizer MODEL] [--sequences 16 64 256] [--profile]

Every sequence is inside its JSON answer, each at its own place, and every draft is accepted, which is the most
work for the host. What a GPU would run from a graph is timed apart and left out.
"""

import argparse
import cProfile
import gc
import json
import statistics
import time
from types import SimpleNamespace
from unittest.mock import patch

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.ipc import encode_report
from thinkgate.engine.modeling.base import LoadOptions, ModelTraits
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.assemble import LoadedModels, assemble
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import JsonSchema, StructuralTag
from thinkgate.reasoning.formats import Phase, find_format

ITEM = {"line": 1, "description": "Blue widget, large", "quantity": 12, "unit_price": 4.5, "taxable": True}
TYPES = {int: "integer", str: "string", float: "number", bool: "boolean"}
FIELDS = {name: {"type": TYPES[type(value)]} for name, value in ITEM.items()}
ITEM_SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM_SCHEMA}
TAG = {
    "type": "tag",
    "begin": "<a>",
    "content": {"type": "json_schema", "json_schema": SCHEMA},
    "end": "</a>",
}
ANSWER = json.dumps([ITEM] * 40)
JOBS = {
    "reasoning": (JsonSchema(json.dumps(SCHEMA)), Phase.REASONING, ANSWER),
    "schema": (JsonSchema(json.dumps(SCHEMA)), Phase.ANSWER, ANSWER),
    "structural tag": (
        StructuralTag(json.dumps({"type": "structural_tag", "format": TAG})),
        Phase.ANSWER,
        "<a>" + ANSWER,
    ),
}
STAGGER, STEPS = 10, 200


class FreeModel:
    def __init__(self, width):
        self.traits = ModelTraits("free", width, 1)

    def allocate_cache(self, blocks, block_size):
        pass

    def forward(self, batch):
        return torch.zeros(len(batch.tokens), 1)

    def logits(self, hidden):
        return hidden.expand(-1, self.traits.vocab_size)

    def release(self, req_index):
        pass


class DeviceClock:
    seconds = 0.0

    def timed(self, function):
        def run(*arguments):
            started = time.thread_time()
            function(*arguments)
            self.seconds += time.thread_time() - started

        return run


def step_milliseconds(vocabulary, compiler, sequences, job, profile=None):
    constraint, phase, text = JOBS[job]
    script, clock = torch.tensor([0, *vocabulary.encode(text)], dtype=torch.int32), DeviceClock()
    speculative = SpeculativeConfig(
        "draft_model", num_speculative_tokens=4, adaptive=False, forced_tokens=False
    )
    config = EngineConfig("", max_num_seqs=sequences, speculative=speculative, reasoning=find_format("qwen3"))
    kernels = SimpleNamespace(
        apply_penalties=lambda logits, rows: logits, sample=lambda _, rows: script[rows.positions]
    )
    model = FreeModel(len(vocabulary))
    compiler.compile(constraint).result()
    with (
        patch("thinkgate.engine.execution.sampler.kernels_for", lambda device: kernels),
        patch.object(ModelRunner, "_run", clock.timed(ModelRunner._run)),
        patch.object(Sampler, "_run", clock.timed(Sampler._run)),
    ):
        networks = LoadedModels(
            model, model, LoadOptions(torch.device("cpu"), torch.float32, 2048), Platform(torch.device("cpu"))
        )
        core, times = assemble(config, networks, vocabulary, compiler, padded=True), []
        gc.freeze()
        for step in range(STAGGER + STEPS):
            for number in range(step, sequences, STAGGER) if step < STAGGER else ():
                core.requests.add(
                    EngineCoreRequest(str(number), [0], 2000, SamplingParams(seed=number), constraint, phase)
                )
            core.requests.drain_inbox()
            if profile and step == STAGGER:
                profile.enable()
            started = time.thread_time() - clock.seconds
            core.step(encode_report)
            times.append(time.thread_time() - clock.seconds - started)
    assert len(core.scheduler.running) == sequences, "a sequence ended early"
    assert not compiler.compile(constraint).result().slow, "the masks left the engine's thread"
    return statistics.mean(times[STAGGER:]) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    vocabulary = Checkpoint.find(arguments.tokenizer, weights=False).vocabulary()
    compiler = Compiler(vocabulary, EngineConfig("").grammar)
    if arguments.profile:
        profile = cProfile.Profile()
        step_milliseconds(vocabulary, compiler, 64, "schema", profile)
        profile.print_stats("tottime")
    else:
        print(f"{'ms a step, by sequences':24}", *(f"{count:>7}" for count in arguments.sequences))
        for job in JOBS:
            times = (
                min(step_milliseconds(vocabulary, compiler, n, job) for _ in range(3))
                for n in arguments.sequences
            )
            print(f"{job:24}", *(f"{each:7.2f}" for each in times), flush=True)
    compiler.close()


if __name__ == "__main__":
    main()
