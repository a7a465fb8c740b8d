"""Asks a server every question, and scores the answers.

Each reply goes into a journal as it arrives, under a digest of its request. A later run takes from there
only what it would have asked in the same way, and asks again what failed.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tqdm import tqdm

from thinkgate.server.bench.load import LoadGenerator, Target, validator
from thinkgate.server.bench.questions import Question
from thinkgate.server.bench.results import Level, Result, Sample
from thinkgate.server.bench.scoring import Accuracy, answer_in, score_fields
from thinkgate.server.bench.workload import Workload
from thinkgate.server.jsonl import Journal


@dataclass(frozen=True)
class _Reply:
    key: str
    sample: Sample
    text: str | None
    wall_seconds: float
    """Since the reply before it, from any client. These add up to the wall time, across restarts too."""


class Evaluation:
    def __init__(
        self, target: Target, workload: Workload, questions: Sequence[Question], answer_key: str = "answer"
    ) -> None:
        self._load = LoadGenerator(target, workload)
        self._workload, self._questions, self._answer_key = workload, questions, answer_key
        self._validators = {
            q.line: validator(q.schema, f"The schema on line {q.line}")
            for q in questions
            if q.schema is not None
        }
        self._replies: dict[str, _Reply] = {}
        self._journal: Journal | None = None

    def resume(self, journal: Journal) -> None:
        for record in journal.recover():
            try:
                reply = _Reply(sample=Sample(**record.pop("sample")), **record)
            except (LookupError, TypeError):
                raise journal.foreign("a record") from None
            self._replies[reply.key] = reply
        self._journal = journal

    async def run(self, concurrency: Sequence[int], rounds: int, label: str | None) -> Result:
        await self._load.warm_up(brief=True)
        label = label or self._load.address
        levels, answers = [], []
        for clients in concurrency:
            requests = self._requests(f"{label} {clients}", rounds)
            todo = {key: body for key, body in requests.items() if key not in self._replies}
            done = len(requests) - len(todo)
            with tqdm(
                total=len(requests), initial=done, unit="answer", leave=False, disable=None
            ) as progress:
                await self._ask(todo, clients, progress.update)
            level, scored = self._score([self._replies[key] for key in requests], clients, rounds)
            levels.append(level)
            answers += scored
        workload = asdict(self._workload) | {
            "prompts": [],
            "questions": len(self._questions),
            "rounds": rounds,
        }
        return Result(label, self._load.model, workload, levels, answers)

    def _requests(self, run: str, rounds: int) -> dict[str, dict[str, Any]]:
        requests, seen = {}, Counter[str]()
        for question in list(self._questions) * rounds:
            schema = self._workload.schema if question.schema is None else question.schema
            extra_body = self._workload.extra_body | question.extra_body
            workload = replace(self._workload, schema=schema, extra_body=extra_body)
            body = workload.chat(self._load.model, question.messages)
            digest = hashlib.sha256(json.dumps([run, body]).encode()).hexdigest()[:32]
            seen[digest] += 1
            requests[f"{digest}-{seen[digest]}"] = body
        return requests

    async def _ask(
        self, todo: dict[str, dict[str, Any]], clients: int, advance: Callable[[], object]
    ) -> None:
        queue, last = iter(todo.items()), time.perf_counter()

        async def client() -> None:
            nonlocal last
            async with self._load.connect() as http:
                for key, body in queue:
                    sample, text = await self._load.request(http, body)
                    now = time.perf_counter()
                    reply = self._replies[key] = _Reply(key, sample, text, now - last)
                    last = now
                    if self._journal and sample.error is None:
                        self._journal.append(asdict(reply))
                    advance()

        await asyncio.gather(*(client() for _ in range(clients)))

    def _score(self, replies: list[_Reply], clients: int, rounds: int) -> tuple[Level, list[dict[str, Any]]]:
        samples, answers = [], []
        fields = defaultdict[str, dict[str, int]](lambda: {"right": 0, "answers": 0})
        for question, reply in zip(list(self._questions) * rounds, replies, strict=True):
            is_valid = self._validators.get(question.line, self._load.is_valid)
            sample = replace(reply.sample, valid=reply.text is not None and is_valid(reply.text))
            samples.append(sample)
            given = answer_in(reply.text or "", question.expected, self._answer_key) if sample.valid else None
            scored = list(score_fields(given, question.expected))
            for path, right in scored:
                fields[path]["right"] += right
                fields[path]["answers"] += 1
            answer = {
                "line": question.line,
                "clients": clients,
                "expected": question.expected,
                "answer": reply.text,
                "right": sample.valid and question.accepts(reply.text or "", self._answer_key),
                "tokens": sample.tokens,
                "seconds": round(sample.total, 4),
                "error": sample.error,
            }
            wrong = [path for path, right in scored if not right]
            answers.append(answer | {"wrong_fields": wrong} if scored else answer)
        seconds, tokens = sum(reply.wall_seconds for reply in replies), sum(s.tokens for s in samples)
        accuracy = Accuracy.of([bool(answer["right"]) for answer in answers], tokens, seconds, rounds)
        return replace(Level.of(clients, samples, seconds), accuracy=accuracy, fields=dict(fields)), answers
