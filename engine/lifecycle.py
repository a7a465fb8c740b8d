"""A request's life around the step: its gate and grammar, what is sent, the last check, redraws, its end.

Every request ends in exactly one output with a finish or an error, unless it is aborted.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

from engine.config import EngineConfig
from engine.gates import Gates
from engine.loops import is_looping
from engine.messages import Fault, Logprobs, Origin, Output, Request, RequestError, Stats, Token
from engine.scheduler import Scheduler
from engine.sequence import Sequence
from engine.window import Window
from grammar.compiler import Compiler
from grammar.constraints import Constraint, ConstraintError
from grammar.matcher import Grammar, MatcherError
from reasoning.tracker import DONE, GAP, Step

log = logging.getLogger("thinkgate.engine")
_TARGET = Origin.TARGET


class Lifecycle:
    def __init__(self, config: EngineConfig, gates: Gates, compiler: Compiler, scheduler: Scheduler) -> None:
        self.sequences: dict[str, Sequence] = {}
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """Work from other threads, which the engine's own thread does between steps."""
        self._config = config
        self._gates = gates
        self._compiler = compiler
        self._scheduler = scheduler
        self._compile_seconds: SimpleQueue[float] = SimpleQueue()
        self._outputs: dict[str, Output] = {}
        self._early: dict[str, Output] = {}
        """Outputs of requests whose constraint has not compiled yet, and may still be refused."""

    def add(self, request: Request) -> None:
        try:
            sequence = self._gates.open(request)
        except Exception as error:
            self._outputs[request.id] = Output(request.id, error=_as_request_error(error))
            return
        self.sequences[request.id] = sequence
        self._scheduler.waiting.append(sequence)
        if request.constraint is None:
            self._output(sequence)
        else:
            self._early[request.id] = Output(request.id)
            self._when_done(sequence, partial(self._compile, request.constraint), self._bind)

    def abort(self, request_id: str) -> None:
        self._early.pop(request_id, None)
        if sequence := self.sequences.pop(request_id, None):
            self._scheduler.remove(sequence)

    def drain_inbox(self) -> None:
        while not self.inbox.empty():
            self.inbox.get()()

    def take_report(self) -> tuple[list[Output], Stats]:
        outputs, stats, pool = list(self._outputs.values()), self.stats, self._scheduler.pool
        self._outputs, self.stats = {}, Stats()
        stats.running, stats.waiting = len(self._scheduler.running), len(self._scheduler.waiting)
        stats.kv_cache_usage = 1 - pool.free / pool.capacity
        stats.compile_seconds = [self._compile_seconds.get() for _ in range(self._compile_seconds.qsize())]
        return outputs, stats

    def commit(self, sequence: Sequence, samples: list[int], logprobs: list[Logprobs] | None) -> int:
        """Commit the window against the target's samples, up to the first stop or limit. Says how many."""
        window, before = sequence.window, len(sequence.tokens)
        steps = window.commit(samples)
        if window.error is not None:
            self._fail(sequence, window.error)
            return 0
        sequence.window = Window(sequence.gate)
        origins = [*window.origins, _TARGET]
        sent = self._output(sequence).tokens
        for place, step in enumerate(steps):
            sequence.tokens.append(step.token)
            cut = step.stage is not DONE and (len(sequence.tokens) >= sequence.limit or self._loops(sequence))
            self._record(
                sequence, sent, sequence.gate.flush(step) if cut else step, origins[place], logprobs, place
            )
            if cut:
                self._finish(sequence, "length")
                break
        sequence.computed = len(sequence.tokens) - 1
        if steps and steps[-1].stage is DONE and sequence.request.id in self.sequences:
            self._conclude(sequence)
        return len(sequence.tokens) - before

    def close(self) -> None:
        self._compiler.close()

    def _record(
        self,
        sequence: Sequence,
        sent: list[Token],
        step: Step,
        origin: Origin,
        logprobs: list[Logprobs] | None,
        place: int,
    ) -> None:
        own = None
        if logprobs:
            own = Logprobs(logprobs[place].chosen, logprobs[place].top[: sequence.logprobs])
        token = Token(step.token, step.phase, step.reasoning, step.answer, origin, own)
        if step.cut:
            sequence.reasoning_cut = self._output(sequence).reasoning_cut = True
        if step.stage >= GAP and sequence.request.constraint is not None:
            sequence.answer += step.answer
            if step.stage is DONE or sequence.withheld or self._withholds(sequence):
                sequence.withheld.append(token)
                return
        sent.append(token)

    def _withholds(self, sequence: Sequence) -> bool:
        grammar = sequence.grammar
        return not sequence.request.streamed or (grammar is not None and grammar.checked_afterwards)

    def _loops(self, sequence: Sequence) -> bool:
        if not self._config.stop_loops or not sequence.answer:
            return False
        length = len(sequence.tokens) - len(sequence.request.prompt)
        return is_looping(sequence.tokens, length - sequence.gate.answer_start)

    def _conclude(self, sequence: Sequence) -> None:
        """The model has ended its turn. A constrained answer must pass its check before it counts."""
        if sequence.grammar is None:
            self._finish(sequence, "stop")
        else:
            sequence.checking = True
            self._when_done(sequence, partial(sequence.grammar.check, bytes(sequence.answer)), self._judge)

    def _judge(self, sequence: Sequence, problem: str | None) -> None:
        if problem is None:
            self._finish(sequence, "stop")
        elif self._withholds(sequence) and sequence.attempt < self._config.max_redraws:
            self.stats.redraws += 1
            sequence.redraw()
            self._scheduler.truncate(sequence)
        else:
            tries = f" in {sequence.attempt + 1} attempts" if sequence.attempt else ""
            raise RequestError(Fault.INVALID_ANSWER, f"The model gave no valid answer{tries}: {problem}")

    def _compile(self, constraint: Constraint) -> Future[Grammar]:
        started, future = time.monotonic(), self._compiler.compile(constraint)
        if not future.done():
            future.add_done_callback(lambda _: self._compile_seconds.put(time.monotonic() - started))
        return future

    def _bind(self, sequence: Sequence, grammar: Grammar) -> None:
        sequence.grammar = grammar
        sequence.gate.bind(grammar)
        self._outputs[sequence.request.id] = self._early.pop(sequence.request.id)
        self._output(sequence)

    def _when_done(
        self, sequence: Sequence, start: Callable[[], Future[Any]], then: Callable[..., None]
    ) -> None:
        """Start work off this thread, and go on with its result. Whatever goes wrong fails this request alone."""

        def resume(future: Future[Any]) -> None:
            if sequence.request.id in self.sequences or sequence.request.id in self._early:
                try:
                    then(sequence, future.result())
                except Exception as error:
                    self._fail(sequence, error)

        try:
            start().add_done_callback(lambda future: self.inbox.put(partial(resume, future)))
        except Exception as error:
            self._fail(sequence, error)

    def _finish(self, sequence: Sequence, reason: Literal["stop", "length"]) -> None:
        output = self._output(sequence)
        output.tokens += sequence.withheld
        output.finish = reason
        self._scheduler.remove(self.sequences.pop(sequence.request.id))

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.abort(sequence.request.id)
        self._output(sequence).error = _as_request_error(error)

    def _output(self, sequence: Sequence) -> Output:
        key = sequence.request.id
        output = self._outputs.get(key) or self._early.get(key)
        if output is None:
            output = self._outputs[key] = Output(key)
        output.cached_tokens, output.discarded_tokens = sequence.cached_tokens, sequence.discarded_tokens
        output.drafted_tokens, output.reasoning_cut = sequence.drafted_tokens, sequence.reasoning_cut
        return output


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ConstraintError):
        return RequestError(Fault.BAD_CONSTRAINT, str(error))
    if isinstance(error, MatcherError):
        return RequestError(Fault.INVALID_ANSWER, str(error))
    log.error("A request failed in its grammar or parser: %s", type(error).__name__)
    return RequestError(Fault.INTERNAL, f"The request failed in its grammar or parser: {error}")
