"""A request's life around the step: its gate and grammar, what is sent, final validation, resampling, its end.

Every request ends in exactly one output with a finish or an error, unless it is aborted.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import repeat
from queue import SimpleQueue
from typing import Any, Literal

from thinkgate.engine.config import EngineConfig
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence import Sequence, SequenceStatus
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.core.slow_masks import SlowMasks
from thinkgate.engine.protocol import (
    EngineCoreOutput,
    EngineCoreRequest,
    ErrorCode,
    Logprobs,
    Origin,
    RequestError,
    Stats,
    Token,
)
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import Constraint, ConstraintError, Violation
from thinkgate.grammar.matcher import Grammar, MatcherError
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.loops import ANSWER_LOOP, CHECK_EVERY
from thinkgate.reasoning.tracker import DONE, GAP, TokenState

logger = logging.getLogger(__name__)
_TARGET = Origin.TARGET
_FinishReason = Literal["stop", "length"]


class RequestManager:
    def __init__(
        self, config: EngineConfig, factory: SequenceFactory, compiler: Compiler, scheduler: Scheduler
    ) -> None:
        self.sequences: dict[str, Sequence] = {}
        """Those whose last output has not been released."""
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """Work from other threads, which the engine's own thread does between steps."""
        self.slow_masks = SlowMasks(config.max_num_seqs, self.inbox.put)
        self._config = config
        self._factory = factory
        self._compiler = compiler
        self._scheduler = scheduler
        self._compile_seconds: SimpleQueue[float] = SimpleQueue()
        self._outputs: dict[str, EngineCoreOutput] = {}

    def add(self, request: EngineCoreRequest) -> None:
        try:
            sequence = self._factory.create(request)
            if request.constraint is not None:
                sequence.compiling = self._compile(request.constraint)
        except Exception as error:
            self._outputs[request.id] = EngineCoreOutput(request.id, error=_as_request_error(error))
            return
        self.sequences[request.id] = sequence
        if (compiling := sequence.compiling) is None:
            self._scheduler.add(sequence)
            self._output(sequence)
        else:
            sequence.held_output = EngineCoreOutput(request.id)
            self._scheduler.add(sequence, compiling=not compiling.done())
            self._when_done(sequence, compiling, self._on_compiled)

    def abort(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.held_output = None
            self._scheduler.finish(sequence)
            if sequence.compiling is not None:
                sequence.compiling.cancel()

    def drain_inbox(self) -> None:
        while not self.inbox.empty():
            self.inbox.get()()

    def take_report(self) -> tuple[list[EngineCoreOutput], Stats]:
        outputs, stats, scheduler = list(self._outputs.values()), self.stats, self._scheduler
        self._outputs, self.stats = {}, Stats()
        stats.running, stats.waiting = (
            len(scheduler.running),
            len(scheduler.waiting) + len(scheduler.deferred),
        )
        stats.kv_cache_usage = 1 - scheduler.pool.num_free / scheduler.pool.capacity
        stats.compile_seconds = [self._compile_seconds.get() for _ in range(self._compile_seconds.qsize())]
        return outputs, stats

    def commit(self, sequence: Sequence, samples: list[int], logprobs: list[Logprobs]) -> int:
        """Commit the window against the target's samples, up to the first stop or limit. Says how many."""
        window = sequence.window
        loop_end = _find_loop(sequence, samples) if self._config.stop_loops else None
        states = window.commit(samples[:loop_end])
        if window.error is not None:
            self._fail(sequence, window.error)
            return 0
        sequence.append([state.token for state in states])
        self._scheduler.update_after_commit(sequence)
        if not states:
            return 0
        # A window never reaches past the limit, so only its last token can meet it.
        done = states[-1].stage is DONE
        cut = not done and (len(states) == loop_end or len(sequence.tokens) >= sequence.max_length)
        if cut:
            states[-1] = sequence.gate.flush(states[-1])
        self._release(sequence, states, _tokens(states, window.origins, logprobs, sequence.logprobs))
        if cut or done:
            self._validate(sequence, "length" if cut else "stop")
        return len(states)

    def add_prompt_logprobs(self, sequence: Sequence, logprobs: list[Logprobs]) -> None:
        """The next of those that it asked for."""
        assert sequence.prompt_logprobs is not None
        sequence.prompt_logprobs += logprobs
        if len(sequence.prompt_logprobs) == len(sequence.request.prompt_token_ids) - 1:
            self._output(sequence).prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None

    def close(self) -> None:
        self.slow_masks.close()
        self._compiler.close()

    def _release(self, sequence: Sequence, states: list[TokenState], tokens: list[Token]) -> None:
        """Send what may be sent. A constrained answer's stop token always waits for final validation."""
        sent = len(tokens)
        if sequence.request.constraint is not None and states[-1].stage >= GAP:
            sequence.answer += b"".join([state.answer for state in states])
            if self._withholds(sequence):
                sent = sum([state.stage < GAP or _only_ends_reasoning(state) for state in states])
            elif states[-1].stage is DONE:
                sent -= 1
            sequence.withheld += tokens[sent:]
        if sent:
            self._output(sequence).tokens += tokens[:sent]

    def _withholds(self, sequence: Sequence) -> bool:
        grammar = sequence.grammar
        return not sequence.request.streamed or (grammar is not None and grammar.checked_afterwards)

    def _validate(self, sequence: Sequence, reason: _FinishReason) -> None:
        """The reply has ended. This is the only way to `_finish`, which releases what was held back."""
        if sequence.grammar is None:
            self._finish(sequence, reason)
            return
        self._scheduler.pause_for_validation(sequence)
        try:
            verdict = sequence.grammar.check(bytes(sequence.answer), cut=reason == "length")
            self._when_done(sequence, verdict, partial(self._on_validated, reason=reason))
        except Exception as error:
            self._fail(sequence, error)

    def _on_validated(self, sequence: Sequence, problem: Violation | None, reason: _FinishReason) -> None:
        if problem is None:
            self._finish(sequence, reason)
        elif self._withholds(sequence) and sequence.attempt < self._config.max_redraws:
            self.stats.resamples += 1
            del sequence.withheld[-sequence.restart_answer() :]
            sequence.answer = bytearray(sequence.gate.last.answer)
            self._scheduler.resume_truncated(sequence)
        else:
            tries = f" in {sequence.attempt + 1} attempts" if sequence.attempt else ""
            message = f"The model gave no valid answer{tries}: {problem}"
            raise RequestError(ErrorCode.INVALID_ANSWER, message, problem.in_tools)

    def _compile(self, constraint: Constraint) -> Future[Grammar]:
        started, future = time.monotonic(), self._compiler.compile(constraint)
        if not future.done():
            future.add_done_callback(
                lambda _: (
                    None if future.cancelled() else self._compile_seconds.put(time.monotonic() - started)
                )
            )
        return future

    def _on_compiled(self, sequence: Sequence, grammar: Grammar) -> None:
        sequence.grammar, sequence.compiling = grammar, None
        sequence.gate.bind(grammar)
        self._scheduler.grammar_ready(sequence)
        self._outputs[sequence.request.id], sequence.held_output = self._output(sequence), None
        if sequence.status is SequenceStatus.FINISHED:
            del self.sequences[sequence.request.id]

    def _when_done(self, sequence: Sequence, work: Future[Any], then: Callable[..., None]) -> None:
        """Go on with the result, on this thread. Whatever goes wrong fails this request alone."""

        def resume() -> None:
            if self.sequences.get(sequence.request.id) is sequence:
                try:
                    then(sequence, work.result())
                except Exception as error:
                    self._fail(sequence, error)

        work.add_done_callback(lambda _: self.inbox.put(resume))

    def _finish(self, sequence: Sequence, reason: _FinishReason) -> None:
        output = self._output(sequence)
        output.tokens += sequence.withheld
        output.finish = reason
        self._scheduler.finish(sequence)
        if sequence.held_output is None:
            del self.sequences[sequence.request.id]

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.abort(sequence.request.id)
        self._output(sequence).error = _as_request_error(error)

    def _output(self, sequence: Sequence) -> EngineCoreOutput:
        key = sequence.request.id
        output = sequence.held_output or self._outputs.get(key)
        if output is None:
            output = self._outputs[key] = EngineCoreOutput(key)
        output.cached_tokens, output.discarded_tokens = (
            sequence.num_cached_tokens,
            sequence.num_discarded_tokens,
        )
        output.drafted_tokens, output.accepted_tokens = (
            sequence.num_drafted_tokens,
            sequence.num_accepted_tokens,
        )
        output.reasoning_end = sequence.gate.ending
        return output


def _tokens(
    states: list[TokenState],
    origins: list[Origin],
    logprobs: list[Logprobs],
    alternatives: int | None,
) -> list[Token]:
    """`origins` are those of the accepted drafts. Any token after them is the target's own."""
    reports = [Logprobs(chosen, top[:alternatives]) for chosen, top in logprobs] if logprobs else repeat(None)
    return [
        Token(state.token, state.phase, state.reasoning, state.answer, origin, report)
        for state, origin, report in zip(states, [*origins, _TARGET], reports, strict=False)
    ]


def _only_ends_reasoning(state: TokenState) -> bool:
    return state.phase is Phase.REASONING and not state.answer


def _find_loop(sequence: Sequence, samples: list[int]) -> int | None:
    """After how many of `samples`, if they are all committed, a constrained answer is first seen to loop."""
    written = sequence.num_output_tokens - sequence.gate.answer_start
    for count in range(1, len(samples) + 1) if sequence.answer else ():
        length = written + count
        if (
            length >= ANSWER_LOOP.reach
            and not length % CHECK_EVERY
            and ANSWER_LOOP.matches(sequence.tokens[-ANSWER_LOOP.reach :] + samples[:count])
        ):
            return count
    return None


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ConstraintError):
        return RequestError(ErrorCode.BAD_CONSTRAINT, str(error), error.in_tools)
    if isinstance(error, MatcherError):
        return RequestError(ErrorCode.INVALID_ANSWER, str(error))
    logger.error("A request failed in its grammar or parser: %s", type(error).__name__)
    return RequestError(ErrorCode.INTERNAL, f"The request failed in its grammar or parser: {error}")
