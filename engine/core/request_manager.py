"""A request's life around the step: its grammar, what is sent, final validation, returns to its thought, its end.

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

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.config import EngineConfig
from thinkgate.engine.core.reply import MaskEffects, Turn
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence import Sequence, SequenceStatus
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.core.slow_masks import SlowMasks
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.outputs import Outputs, Spans, header_of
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
from thinkgate.engine.state.batch import Ints
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import Constraint, ConstraintError, Violation
from thinkgate.grammar.matcher import Grammar, MatcherError
from thinkgate.grammar.overruling import Objection, has_helped
from thinkgate.reasoning.second_thought import on_overruling, on_violation
from thinkgate.reasoning.tracker import TokenState

logger = logging.getLogger(__name__)
_FinishReason = Literal["stop", "length"]
_HELD_REPORT = 16
"""While an answer is held back, its length is reported once in this many tokens."""


class RequestManager:
    def __init__(
        self,
        config: EngineConfig,
        factory: SequenceFactory,
        compiler: Compiler,
        scheduler: Scheduler,
        buffers: Buffers,
        max_model_len: int,
    ) -> None:
        """`max_model_len` is less than the buffers allow if the cache holds no more."""
        self.sequences: dict[str, Sequence] = {}
        """Those whose last output has not been released."""
        self.scoring_prompts: set[Sequence] = set()
        """The sequences whose prompt's log-probabilities are still to be worked out."""
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """Work from other threads, which the engine's own thread does between steps."""
        self.slow_masks = SlowMasks(config.max_num_seqs, self.inbox.put)
        self._config = config
        self._factory = factory
        self._compiler = compiler
        self._scheduler = scheduler
        self._compile_seconds: SimpleQueue[float] = SimpleQueue()
        self._table, self._gates = buffers.requests, buffers.gates
        self._max_model_len = max_model_len
        self._outputs: dict[str, EngineCoreOutput] = {}
        self._spans: Spans | None = None
        self._headers = np.empty(config.max_num_seqs, object)
        """What each quiet row's spans are sent with."""
        self._texts = np.array(factory.visible_texts, object)

    def add(self, request: EngineCoreRequest) -> None:
        try:
            sequence = self._factory.create(request)
            if request.constraint is not None:
                sequence.compiling = self._compile(request.constraint)
        except Exception as error:
            self._outputs[request.id] = EngineCoreOutput(request.id, error=_as_request_error(error))
            return
        self.sequences[request.id] = sequence
        if sequence.prompt_logprobs is not None:
            self.scoring_prompts.add(sequence)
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
            self.scoring_prompts.discard(sequence)
            self._scheduler.finish(sequence)
            if sequence.compiling is not None:
                sequence.compiling.cancel()

    def drain_inbox(self) -> None:
        while not self.inbox.empty():
            self.inbox.get()()

    def take_report(self) -> tuple[Outputs, Stats]:
        outputs, stats, scheduler = (
            Outputs(list(self._outputs.values()), self._spans),
            self.stats,
            self._scheduler,
        )
        self._outputs, self._spans, self.stats = {}, None, Stats()
        stats.running, stats.waiting = (
            len(scheduler.running),
            len(scheduler.waiting) + len(scheduler.deferred),
        )
        stats.kv_cache_usage = 1 - scheduler.pool.num_free / scheduler.pool.capacity
        stats.compile_seconds = [self._compile_seconds.get() for _ in range(self._compile_seconds.qsize())]
        return outputs, stats

    def send_spans(self, rows: Ints, tokens: NDArray[np.integer], counts: Ints, accepted: Ints) -> None:
        """Sends the first `counts` of [rows, count] tokens, which quiet rows have committed."""
        tokens = tokens[np.arange(tokens.shape[1]) < counts[:, None]]
        numbers = [counts.tolist(), accepted.tolist(), *self._table.draft_totals[rows].T.tolist()]
        self._spans = Spans(
            self._headers[rows].tolist(), numbers, tokens.tolist(), self._texts.take(tokens).tolist()
        )

    def commit(
        self,
        sequence: Sequence,
        states: list[TokenState],
        origins: list[Origin],
        logprobs: list[Logprobs],
        effects: MaskEffects,
    ) -> None:
        """Goes on from tokens that the sequence and its gate have just committed. There may be none."""
        reply, turn = sequence.reply, None
        if states:
            tokens = _tokens(states, origins, logprobs, sequence.request.sampling.logprobs)
            turn = reply.take(states, tokens, logprobs, effects)
        if turn is Turn.DROP_TRIAL:
            reply.drop_trial()
            self._rewind(sequence)
        elif turn:
            self._validate(sequence, "stop" if turn is Turn.STOP else "length")
        elif (released := reply.release()) or 0 < len(reply.held) % _HELD_REPORT <= len(states):
            self._output(sequence).tokens += released
        if reply.in_trial and sequence.logprobs is None:
            self._table.logprobs[sequence.row] = sequence.logprobs = 0
        if sequence.is_running:
            self._classify(sequence)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        self.abort(sequence.request.id)
        self._output(sequence).error = _as_request_error(error)

    def add_prompt_logprobs(self, sequence: Sequence, logprobs: list[Logprobs]) -> None:
        """The next of those that it asked for."""
        assert sequence.prompt_logprobs is not None
        sequence.prompt_logprobs += logprobs
        if len(sequence.prompt_logprobs) == len(sequence.request.prompt_token_ids) - 1:
            self._output(sequence).prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
            self.scoring_prompts.remove(sequence)

    def close(self) -> None:
        self.slow_masks.close()
        self._compiler.close()

    def _classify(self, sequence: Sequence) -> None:
        """A row may turn quiet only if its tokens can be sent as they come, with nothing beside their text."""
        is_plain = sequence.held_output is None and sequence.logprobs is None and not sequence.reply.held
        if self._gates.classify(sequence.row, (sequence.max_length - sequence.length - 1) * is_plain):
            blank = _with_totals(EngineCoreOutput(sequence.request.id), sequence)
            self._headers[sequence.row] = header_of(blank, sequence.gate.answering)

    def _validate(self, sequence: Sequence, reason: _FinishReason) -> None:
        """The reply has ended. This is the only way to `_finish`, which releases what was held back."""
        if sequence.grammar is None:
            self._finish(sequence, reason)
            return
        self._scheduler.pause_for_validation(sequence)
        try:
            verdict = sequence.grammar.check(bytes(sequence.reply.answer), cut=reason == "length")
            self._when_done(sequence, verdict, partial(self._on_validated, reason=reason))
        except Exception as error:
            self.fail(sequence, error)

    def _on_validated(self, sequence: Sequence, problem: Violation | None, reason: _FinishReason) -> None:
        reply, grammar = sequence.reply, sequence.grammar
        if reply.has_fallback and (problem is not None or reason == "length"):
            self._finish(sequence, "stop", falls_back=True)
        elif problem is not None:
            self._retry(sequence, problem)
        elif grammar and reply.wishes and (reason == "stop" or reply.has_calls):
            found = grammar.objections(bytes(reply.answer), reply.wishes)
            self._when_done(sequence, found, partial(self._on_objections, reason=reason))
        else:
            self._on_objections(sequence, [], reason)

    def _on_objections(self, sequence: Sequence, objections: list[Objection], reason: _FinishReason) -> None:
        reply = sequence.reply
        if reply.has_fallback and not has_helped(reply.objections, objections):
            self._finish(sequence, "stop", falls_back=True)
            return
        reply.objections = objections
        text = on_overruling([each.sentence for each in objections])
        if not (objections and reason == "stop" and self._think_again(sequence, text, is_valid=True)):
            self._finish(sequence, reason)

    def _retry(self, sequence: Sequence, problem: Violation) -> None:
        """An invalid answer is thought over if it can be, and otherwise redrawn."""
        reply = sequence.reply
        if self._think_again(sequence, on_violation(problem), is_valid=False):
            return
        retries = sequence.attempt + reply.num_second_thoughts
        if not reply.holds_answer or retries >= self._config.max_redraws:
            tries = f" in {retries + 1} attempts" if retries else ""
            message = f"The model gave no valid answer{tries}: {problem}"
            raise RequestError(ErrorCode.INVALID_ANSWER, message, problem.in_tools)
        self.stats.resamples += 1
        sequence.attempt += 1
        reply.redraw()
        self._rewind(sequence)

    def _think_again(self, sequence: Sequence, text: str, is_valid: bool) -> bool:
        reply, room = sequence.reply, self._max_model_len - len(sequence.request.prompt_token_ids)
        may_retry = sequence.attempt + reply.num_second_thoughts < self._config.max_redraws
        if does := may_retry and reply.think_again(text, room, is_valid):
            self._rewind(sequence)
        return does

    def _rewind(self, sequence: Sequence) -> None:
        """Takes the sequence back to where its reply has gone."""
        request, reply = sequence.request, sequence.reply
        sequence.max_length = len(request.prompt_token_ids) + reply.max_length
        sequence.logprobs = request.sampling.logprobs
        self._scheduler.rewind(sequence, len(request.prompt_token_ids) + reply.length)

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
        sequence.reply.is_checked_afterwards = grammar.checked_afterwards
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
                    self.fail(sequence, error)

        work.add_done_callback(lambda _: self.inbox.put(resume))

    def _finish(self, sequence: Sequence, reason: _FinishReason, falls_back: bool = False) -> None:
        rest = sequence.reply.finish(falls_back)
        output = self._output(sequence)
        output.tokens += rest
        output.finish, output.second_reasoning = reason, sequence.reply.second_reasoning
        output.overruled = tuple(each.overruled for each in sequence.reply.objections)
        self._scheduler.finish(sequence)
        if sequence.held_output is None:
            del self.sequences[sequence.request.id]

    def _output(self, sequence: Sequence) -> EngineCoreOutput:
        key = sequence.request.id
        output = sequence.held_output or self._outputs.get(key)
        if output is None:
            output = self._outputs[key] = EngineCoreOutput(key)
        return _with_totals(output, sequence)


def _with_totals(output: EngineCoreOutput, sequence: Sequence) -> EngineCoreOutput:
    reply = sequence.reply
    output.cached_tokens, output.discarded_tokens = sequence.num_cached_tokens, reply.num_discarded_tokens
    output.drafted_tokens, output.accepted_tokens = sequence.draft_totals
    output.held_tokens, output.reasoning_end = len(reply.held), reply.ending
    output.second_thoughts = reply.num_second_thoughts
    if reply.early_exit:
        output.trial_tokens = reply.early_exit.num_dropped_tokens
    return output


def _tokens(
    states: list[TokenState], origins: list[Origin], logprobs: list[Logprobs], alternatives: int | None
) -> list[Token]:
    reports = (
        [Logprobs(chosen, top[:alternatives]) for chosen, top in logprobs]
        if logprobs and alternatives is not None
        else repeat(None)
    )
    return [
        Token(state.token, state.phase, state.reasoning, state.answer, origin, report)
        for state, origin, report in zip(states, origins, reports, strict=False)
    ]


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ConstraintError):
        return RequestError(ErrorCode.BAD_CONSTRAINT, str(error), error.in_tools)
    if isinstance(error, MatcherError):
        return RequestError(ErrorCode.INVALID_ANSWER, str(error))
    logger.error("A request failed in its grammar or parser: %s", type(error).__name__)
    return RequestError(ErrorCode.INTERNAL, f"The request failed in its grammar or parser: {error}")
