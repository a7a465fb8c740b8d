"""Asks each question under every setting, on an engine in this process.

Noise is keyed by position, so under one seed every setting has the same thought until it is closed. The thought is
therefore generated once. A gate says where a budget would close it, and the answer is generated from there.
"""

import itertools
import json
import time
from dataclasses import replace

from transformers import AutoTokenizer

from benchmarks.accuracy.report import BUDGETS, FREE, NO_THINKING
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.budget import DEFAULT_BUDGET_MESSAGE
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.reasoning.tracker import CLOSING, THINKING, ReasoningEnd
from thinkgate.server.bench.scoring import is_right

SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
FORMAT, PADDING = find_format("qwen3"), ("\n", "\n")
MAX_THOUGHT, MAX_ANSWER = 2048, 64
BATCH = 24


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
        return self._run([self._answer(question) for question in questions], BATCH)

    def time(self, question):
        (row,) = self._run([self._timed(question)], 1)
        return row

    def _timed(self, question):
        """After a first request has put the prompt into the prefix cache."""
        request = self._request(question)
        yield replace(request, max_tokens=1)
        started = time.perf_counter()
        tokens, _ = yield request
        return {"line": question.line, "tokens": len(tokens), "seconds": time.perf_counter() - started}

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
        row[NO_THINKING] = _result(question, *(yield self._request(question, thinking=False)))
        tokens, output = yield request
        row[FREE] = _result(question, tokens, output)
        row["thought"] = b"".join(token.reasoning for token in tokens).decode(errors="replace")
        for budget in BUDGETS:
            closings = {"bare cut": {"budget_message": "", "marker_padding": ("", "")}, "message": {}}
            for name, closing in closings.items():
                closed = self._closed(replace(request, thinking_budget=budget, **closing), _ids(tokens))
                result = row[FREE]
                if closed:
                    answer, output = yield _answer_after(request, closed)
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
                live[request.id] = job, []
            self.core.requests.drain_inbox()
            if not self.core.step(lambda sent, _: outputs.extend(sent)):
                time.sleep(0.002)
            for output in outputs:
                job, tokens = live[output.request_id]
                tokens += output.tokens
                if output.error:
                    raise output.error
                if output.finish:
                    del live[output.request_id]
                    ready.insert(0, (job, (tokens, output)))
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
        "end": output.reasoning_end,
    }
