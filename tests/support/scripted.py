"""A model that writes what a test tells it to, and a way to run requests through a core.

The scripted model keeps its tokens in a paged cache of its own and reads each context back through the block
table, so an error in slots, prefix sharing or rollback shows as wrong text.
"""

import functools
import os
import time
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.core.sequence import SequenceStatus
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.modeling.base import LoadOptions, ModelTraits
from thinkgate.engine.modeling.progress import Progress
from thinkgate.engine.protocol import EngineCoreOutput, Stats
from thinkgate.engine.spec_decode.methods import AUTO, OWN_LENGTH
from thinkgate.engine.startup.assemble import LoadedModels, assemble
from thinkgate.grammar.compiler import Compiler

CHOICES = 4


class ScriptedModel:
    """`script(context)` gives the next token, or several in falling order of preference.

    Other tokens are far behind, with those that close JSON ahead of the rest, so that a script that a grammar
    overrules still ends.
    """

    def __init__(self, vocabulary, script, margin=20.0):
        self.traits = ModelTraits("a scripted model", len(vocabulary), kv_bytes_per_token=4, takes_trees=True)
        self.script = script
        self.margin = margin
        self.forwards = 0
        self.base = torch.zeros(len(vocabulary))
        for token, piece in enumerate(vocabulary.pieces):
            if piece in (b'"', b"}", b"]", b","):
                self.base[token] = 8.0
            elif not piece.strip():
                self.base[token] = -8.0
        self.base[vocabulary.end_of_turn[0]] = 9.0

    def allocate_cache(self, blocks, block_size):
        self.cache = np.zeros((blocks, block_size), np.int32)

    def forward(self, batch):
        self.forwards += 1
        self.cache.reshape(-1)[batch.slot_mapping.numpy()] = batch.tokens.numpy()
        hidden = np.full((len(batch.tokens), CHOICES), -1, np.float32)
        starts, positions = batch.query_start_loc.tolist(), batch.positions.tolist()
        for req_index, first, end in zip(batch.req_indices.tolist(), starts, starts[1:], strict=False):
            if first == end:
                continue
            blocks = batch.block_table[req_index, : positions[end - 1] // self.cache.shape[1] + 1].numpy()
            context = self.cache[blocks].reshape(-1).tolist()
            # Only the last tokens of a request are ever sampled.
            for index in range(max(first, end - (24 if batch.skips is None else 64)), end):
                seen = context[: positions[index] + 1]
                if batch.skips is not None and (skips := int(batch.skips[index])):
                    hidden_places = {len(seen) - 2 - bit for bit in range(63) if skips >> bit & 1}
                    seen = [token for place, token in enumerate(seen) if place not in hidden_places]
                assert len(seen) - 1 == batch.true_positions[index]
                wanted = self.script(seen)
                wanted = [wanted] if isinstance(wanted, int) else wanted[:CHOICES]
                hidden[index, : len(wanted)] = wanted
        return torch.from_numpy(hidden)

    def move_kv(self, sources, destinations):
        slots = self.cache.reshape(-1)
        slots[destinations.numpy()] = slots[sources.numpy()]

    def logits(self, hidden):
        logits = torch.cat((self.base, torch.zeros(1))).repeat(len(hidden), 1)
        for rank in reversed(range(CHOICES)):
            logits[torch.arange(len(hidden)), hidden[:, rank].long()] = self.margin * (1 + CHOICES - rank)
        return logits[:, :-1].contiguous()

    def release(self, req_index):
        pass


def reciting(prompt, tokens, then):
    """A script that writes `tokens` after `prompt` by position, whatever was sampled, and then `then`."""

    def script(context):
        position = len(context) - len(prompt)
        return tokens[position] if 0 <= position < len(tokens) else then

    return script


@functools.cache
def shared_compiler(vocabulary):
    return Compiler(vocabulary, EngineConfig("").grammar)


def scripted_core(vocabulary, target, draft=None, *, padded=False, compiler=None, **settings):
    """`target` and `draft` are scripts or models. `settings` are EngineConfig's fields."""
    settings = {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 128} | settings
    config = EngineConfig("scripted", **settings)
    return assemble_scripted(
        config, vocabulary, target, draft, compiler or shared_compiler(vocabulary), padded
    )


def assemble_scripted(config, vocabulary, target, draft, compiler, padded=False):
    if config.speculative and config.speculative.method == AUTO:  # A script has no files to be recognised by.
        length = config.speculative.num_speculative_tokens
        length = SpeculativeConfig.num_speculative_tokens if length == OWN_LENGTH else length
        speculative = replace(config.speculative, method="draft_model", num_speculative_tokens=length)
        config = replace(config, speculative=speculative)
    target, draft = (
        m if m is None or hasattr(m, "traits") else ScriptedModel(vocabulary, m) for m in (target, draft)
    )
    options = LoadOptions(torch.device("cpu"), torch.float32, config.max_model_len or 4096)
    return assemble(
        config, LoadedModels(target, draft, options, Platform(options.device)), vocabulary, compiler, padded
    )


@dataclass(frozen=True)
class Recital:
    """An `AsyncEngine(build=...)` whose model answers each prompt with a text.

    `replies` maps a cue to the reply for prompts that contain it; the first match wins and "" matches all. The
    prompt ends with the last `turn_start`. The tokenizer is that of the folder `config.model` if there is one.
    A prompt with "[crash]" in it ends the process, and one with "[hang]" stalls it. One with "[slow]" takes
    five seconds over a forward pass that keeps making progress.
    """

    replies: tuple[tuple[str, str], ...]
    turn_start: str = "<|im_start|>"
    step_seconds: float = 0.0

    def __call__(self, config):
        from thinkgate.engine.checkpoint import Checkpoint

        if os.path.isdir(config.model):
            vocabulary = Checkpoint.find(config.model, weights=False).vocabulary(config.reasoning)
        else:
            vocabulary = build_vocabulary()
        progress = Progress()
        script = self._script(vocabulary, progress)
        target = ScriptedModel(vocabulary, script)
        if self.step_seconds:
            forward = target.forward
            target.forward = lambda batch: (time.sleep(self.step_seconds), forward(batch))[1]
        draft = None
        if config.speculative and config.speculative.model:

            def draft(context):
                return script(context) if len(context) % 5 else 0

        core = assemble_scripted(config, vocabulary, target, draft, Compiler(vocabulary, config.grammar))
        core.progress = progress
        return core

    def _script(self, vocabulary, progress):
        (turn_start,) = vocabulary.encode(self.turn_start)
        stop, newline = vocabulary.end_of_turn[0], vocabulary.encode("\n")[0]

        @functools.lru_cache(1024)
        def reply_to(prompt):
            text = b"".join(vocabulary.pieces[token] for token in prompt).decode(errors="replace")
            if "[crash]" in text:
                os._exit(3)
            if "[hang]" in text:
                time.sleep(3600)
            for _ in range(50 if "[slow]" in text else 0):
                time.sleep(0.1)
                progress.advance()
            return vocabulary.encode(next((reply for cue, reply in self.replies if cue in text), ""))

        def script(context):
            """The reply is recited by position, from the line after the last turn's role."""
            try:
                start = context.index(newline, len(context) - context[::-1].index(turn_start)) + 1
            except ValueError:
                return stop
            reply, position = reply_to(tuple(context[:start])), len(context) - start
            return reply[position] if position < len(reply) else stop

        return script


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    last: EngineCoreOutput | None = None

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def reasoning(self):
        return b"".join(token.reasoning for token in self.tokens).decode(errors="replace")

    @property
    def answer(self):
        return b"".join(token.answer for token in self.tokens).decode(errors="replace")

    @property
    def finish(self):
        return self.last and self.last.finish

    @property
    def error(self):
        return self.last and self.last.error


def _awaits_a_worker(sequence):
    validating = SequenceStatus.VALIDATING, SequenceStatus.VALIDATING_PREEMPTED
    return sequence.compiling is not None or sequence.status in validating


def generate(core, requests, stats: list[Stats] | None = None, between_steps=None, lockstep=False):
    """Run `requests` together to their ends, and return a Reply for each.

    In `lockstep`, no step runs while a grammar worker is busy, so the schedule does not depend on the clock.
    """
    replies = {request.id: Reply() for request in requests}

    def receive(outputs, report):
        if stats is not None:
            stats.append(report)
        for output in outputs:
            if output.request_id in replies:
                replies[output.request_id].tokens += output.tokens
                replies[output.request_id].last = output

    for request in requests:
        core.requests.add(request)
    while True:
        core.requests.drain_inbox()
        while lockstep and any(map(_awaits_a_worker, core.requests.sequences.values())):
            core.requests.inbox.get(timeout=60)()
        busy = core.step(receive)
        if between_steps:
            between_steps()
        if all(reply.finish or reply.error for reply in replies.values()):
            return list(replies.values())
        if not busy:
            core.requests.inbox.get(timeout=60)()
