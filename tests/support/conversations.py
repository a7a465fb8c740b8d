"""Conversations of random tokens, through the whole engine."""

import json
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.support.scripted import generate
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import find_format

VOCABULARY = build_vocabulary()
(TURN,) = VOCABULARY.encode("<|im_start|>")
HEADER = [TURN, 70, 71, 72]
# No mask can keep items apart, so most first answers are resampled.
DISTINCT = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 2}, "uniqueItems": True}
DISTINCT = JsonSchema(json.dumps(DISTINCT | {"minItems": 3, "maxItems": 3}), False)


def turn(length, seed):
    return [TURN, *random.Random(seed).choices(range(200), k=length - 1)]


SYSTEM = turn(49, 0)


def chat(name, *turns, limit=20, **settings):
    prompt = [token for each in turns for token in each] + HEADER
    sampling = SamplingParams(seed=len(prompt), temperature=0.3, logprobs=0)
    settings = {"ignore_eos": True, "turn_start_token_ids": (TURN,)} | settings
    return EngineCoreRequest(name, prompt, limit, sampling, **settings)


class CheckedEngine:
    """Serves requests, and asserts that each token has the probability that transformers gives it."""

    def __init__(self, models, family, method=None, platform=None, **settings):
        """`models` is a folder of checkpoints, and transformers' model of each by its name."""
        folder, oracles = models
        draft = str(folder / method) if method in ("eagle3", "draft_model", "dflash") else None
        speculative = method and SpeculativeConfig(method, draft, None, 3, False, prompt_lookup_min=1)
        settings = {"max_model_len": 200, "max_num_seqs": 3, "max_num_batched_tokens": 150} | settings
        config = EngineConfig(str(folder / family), None, "cpu", speculative=speculative, **settings)
        self.core = build_core(replace(config, reasoning=find_format("qwen3")), platform)
        self.close, self.stats, self._oracle = self.core.requests.close, [], oracles[family]
        self._running = platform.lazily if platform else nullcontext

    def __call__(self, *requests, between_steps=None):
        with self._running():
            replies = generate(self.core, requests, self.stats, between_steps, lockstep=True)
        for request, reply in zip(requests, replies, strict=True):
            assert reply.finish, reply.error
            logits = self._oracle(torch.tensor([request.prompt_token_ids + reply.ids])).logits[0]
            logprobs = logits[-len(reply.ids) - 1 : -1].log_softmax(-1)[range(len(reply.ids)), reply.ids]
            assert [token.logprobs.chosen for token in reply.tokens] == pytest.approx(
                logprobs.tolist(), abs=2e-3
            )
        return replies

    def cached(self, *requests):
        return [reply.last.cached_tokens for reply in self(*requests)]
