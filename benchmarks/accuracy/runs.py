"""Asks each question under every setting, on an engine in this process.

Noise is keyed by position, so under one seed every setting has the same thought until it is closed. The thought is
therefore generated once, with every trial of an early exit noted and dropped. A gate says where a budget would
close it, and the answer is generated from there.
"""

import itertools
import json
import time
from dataclasses import replace
from unittest.mock import patch

from transformers import AutoTokenizer

from benchmarks.accuracy.report import BUDGETS, EARLY_EXIT, FREE, NO_THINKING
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.budget import DEFAULT_BUDGET_MESSAGE
from thinkgate.reasoning.early_exit import EarlyExit
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.reasoning.tracker import CLOSING, THINKING, ReasoningEnd
from thinkgate.server.bench.scoring import is_right

SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
FORMAT, PADDING = find_format("qwen3"), ("\n", "\n")
MAX_THOUGHT, MAX_ANSWER = 2048, 64
BATCH = 24


class NotingTrials(EarlyExit):
    """Drops every trial, and notes each whole one: the report then applies any threshold."""

    def __init__(self, *args):
        super().__init__(*args)
        self.trials = []

    def _judge(self, start, cost):
        spent = self.num_dropped_tokens
        with patch("thinkgate.reasoning.early_exit.MAX_DOUBT", -1):
            super()._judge(start, cost)
        answer = self._answer.decode(errors="replace")
        self.trials.append(
            {"answer": answer, "doubt": self._doubt, "tokens": start + cost, "trial_tokens": spent}
        )


class Runs:
    def __init__(self, model):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.factory = SequenceFactory(Checkpoint.find(model).vocabulary(FORMAT), FORMAT)
        settings = {"max_model_len": 2688, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 4 << 30}
        self.core = build_core(
            EngineConfig(model, dtype="bfloat16", quantization="int4", reasoning=FORMAT, **settings)
        )
        self.ids = itertools.count()

    def close(self):
        self.core.requests.close()

    def answer_all(self, questions):
        with patch("thinkgate.engine.core.sequence_factory.EarlyExit", NotingTrials):
            yield from self._run([self._answer(question) for question in questions], BATCH)

    def time(self, question):
        """A salt keeps the settings from finding one another's question in the prefix cache."""
        row = {"line": question.line}
        for name in (FREE, EARLY_EXIT):
            request = replace(self._request(question), early_exit=name == EARLY_EXIT, cache_salt=name)
            started = time.perf_counter()
            (row[name],) = self._run([self._timed(question, request)], 1)
            row[name]["seconds"] = time.perf_counter() - started - row[name]["first_token_seconds"]
        return row

    def _timed(self, question, request):
        started = time.perf_counter()
        yield replace(request, max_tokens=1)
        first_token_seconds = time.perf_counter() - started
        tokens, output, _ = yield request
        return _result(question, tokens, output) | {"first_token_seconds": first_token_seconds}

    def _request(self, question, thinking=True):
        text = self.tokenizer.apply_chat_template(
            question.messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )
        return EngineCoreRequest(
            "",
            self.tokenizer.encode(text, add_special_tokens=False),
            MAX_THOUGHT + MAX_ANSWER,
            SamplingParams(seed=question.line, temperature=0.6, top_p=0.95),
            JsonSchema(json.dumps(SCHEMA)),
            Phase.UNDECIDED if thinking else Phase.ANSWER,
            thinking_budget=MAX_THOUGHT,
            budget_message=DEFAULT_BUDGET_MESSAGE,
            marker_padding=PADDING,
            conversation=True,
        )

    def _answer(self, question):
        """Yields requests, is sent their replies, and returns the question's row."""
        request = self._request(question)
        row = {"line": question.line}
        row[NO_THINKING] = _result(question, *(yield self._request(question, thinking=False))[:2])
        tokens, output, sequence = yield replace(request, early_exit=True)
        row[EARLY_EXIT] = _result(question, tokens, output)
        row[FREE] = row[EARLY_EXIT] | {"trial_tokens": 0}
        row["trials"] = [
            trial | {"right": is_right(trial["answer"], question.expected)}
            for trial in sequence.gate.early_exit.trials
        ]
        row["thought"] = b"".join(token.reasoning for token in tokens).decode(errors="replace")
        for budget in BUDGETS:
            closings = {"bare cut": {"budget_message": "", "marker_padding": ("", "")}, "message": {}}
            for name, closing in closings.items():
                closed = self._closed(replace(request, thinking_budget=budget, **closing), _ids(tokens))
                result = row[FREE]
                if closed:
                    answer, output, _ = yield _answer_after(request, closed)
                    result = _result(question, answer, output) | {
                        "tokens": len(closed) + len(answer),
                        "end": "budget",
                    }
                row[f"Budget {budget}, {name}"] = result
        return row

    def _closed(self, request, token_ids):
        """The reply up to the end of the closing that `request` would force, or None if it would force none."""
        gate = self.factory.create(request).gate
        for count, token in enumerate(token_ids, 1):
            gate.push(token)
            if gate.last.stage is not THINKING:
                forced = gate.last.stage is CLOSING and gate.last.ending is ReasoningEnd.BUDGET
                return token_ids[:count] + gate.forced_tokens() if forced else None
        return None

    def _run(self, jobs, at_once):
        """Drives generators of requests, and yields what each returns."""
        live, outputs, ready = {}, [], [(job, None) for job in jobs]
        while live or ready:
            while ready and len(live) < at_once:
                job, reply = ready.pop(0)
                try:
                    request = replace(job.send(reply), id=str(next(self.ids)))
                except StopIteration as finished:
                    yield finished.value
                    continue
                self.core.requests.add(request)
                live[request.id] = job, [], self.core.requests.sequences[request.id]
            self.core.requests.drain_inbox()
            if not self.core.step(lambda sent, _: outputs.extend(sent)):
                time.sleep(0.002)
            for output in outputs:
                job, tokens, sequence = live[output.request_id]
                tokens += output.tokens
                if output.error:
                    raise output.error
                if output.finish:
                    del live[output.request_id]
                    ready.insert(0, (job, (tokens, output, sequence)))
            outputs.clear()


def _ids(tokens):
    return [token.id for token in tokens]


def _answer_after(request, closed):
    prompt = request.prompt_token_ids + closed
    return replace(request, prompt_token_ids=prompt, first_phase=Phase.ANSWER, max_tokens=MAX_ANSWER)


def _result(question, tokens, output):
    answer = b"".join(token.answer for token in tokens).decode(errors="replace")
    return {
        "answer": answer,
        "right": is_right(answer, question.expected),
        "tokens": len(tokens),
        "trial_tokens": output.trial_tokens,
        "end": output.reasoning_end,
    }
