"""Prometheus metrics: vLLM's names where they mean the same, after our own prefix, and the gate's own."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from thinkgate.engine.protocol import Stats
from thinkgate.reasoning.formats import Phase

if TYPE_CHECKING:
    from thinkgate.server.outputs.events import Delta

_SHORT = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_LONG = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS = tuple(first * 10**power for power in range(6) for first in (1, 2, 5))
_DRAFT_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 16, 32)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._model = model_name
        ProcessCollector(registry=self.registry)
        self._declare_engine()
        self._declare_speculation()
        self._declare_requests()

    def _declare_engine(self) -> None:
        self.running = self._one(Gauge, "num_requests_running", "Sequences in the batch.")
        self.waiting = self._one(Gauge, "num_requests_waiting", "Sequences that wait for the batch.")
        self.kv_cache_usage = self._one(Gauge, "kv_cache_usage_perc", "Share of KV blocks in use, 0 to 1.")
        self.ready = self._one(Gauge, "engine_ready", "1 while the engine takes requests.")
        self.restarts = self._one(Counter, "engine_restarts", "Restarts of the engine process.")
        self.preemptions = self._one(Counter, "num_preemptions", "Sequences that gave up their KV blocks.")
        self.cache_queries = self._one(Counter, "prefix_cache_queries", "Tokens sought in the prefix cache.")
        self.cache_hits = self._one(Counter, "prefix_cache_hits", "Tokens found in the prefix cache.")
        self.resamples = self._one(
            Counter, "redraws", "Answers that failed final validation and were resampled."
        )
        self.queue_time = self._histogram("request_queue_time_seconds", "Wait for the batch.", _LONG)
        self.compile_time = self._histogram("grammar_compile_seconds", "Wait for a new grammar.", _SHORT)

    def _declare_speculation(self) -> None:
        phases, first = ("reasoning", "answer"), ("0",)
        self.windows = self._counters("spec_decode_num_drafts", "Windows verified.", "phase", phases)
        self.drafted = self._counters("spec_decode_num_draft_tokens", "Drafts verified.", "phase", phases)
        self.accepted = self._counters("spec_decode_num_accepted_tokens", "Drafts accepted.", "phase", phases)
        self.drafted_at = self._counters(
            "spec_decode_num_draft_tokens_per_pos",
            "Drafts verified, by position in the window.",
            "position",
            first,
        )
        self.accepted_at = self._counters(
            "spec_decode_num_accepted_tokens_per_pos", "Drafts accepted, by position.", "position", first
        )
        self.draft_length = self._histogram("spec_decode_draft_length", "Chosen each step.", _DRAFT_LENGTHS)
        self.forced_tokens = self._one(Counter, "forced_tokens", "Accepted drafts that a grammar forced.")

    def _declare_requests(self) -> None:
        self.prompt_tokens = _PromptTokens(
            self._one(Counter, "prompt_tokens", "Tokens of prompts."),
            self._histogram("request_prompt_tokens", "A request's prompt.", _TOKENS),
        )
        self.choice_tokens = self._histogram("request_generation_tokens", "A finished choice.", _TOKENS)
        self.longest_choice = self._histogram(
            "request_max_num_generation_tokens", "A request's longest choice.", _TOKENS
        )
        self.open_requests: WeakValueDictionary[float, _Choices] = WeakValueDictionary()
        """By their time of arrival."""
        self.generation_tokens = self._one(Counter, "generation_tokens", "Tokens of replies.")
        self.reasoning_tokens = self._one(Counter, "reasoning_tokens", "Tokens of reasoning, with markers.")
        self.reasoning_cuts = self._one(Counter, "reasoning_cuts", "Thoughts that the server ended.")
        self.second_thoughts = self._one(Counter, "second_thoughts", "Returns from an answer to its thought.")
        self.overruled = self._one(Counter, "overruled_values", "Values returned as the mask forced them.")
        reasons = ("stop", "length", "tool_calls")
        self.successes = self._counters("request_success", "Finished choices.", "finished_reason", reasons)
        self.failures = self._counters("request_failure", "Requests that failed.", "code", ("unavailable",))
        self.first_token = self._histogram("time_to_first_token_seconds", "Arrival to first token.", _LONG)
        self.between_steps = self._histogram("inter_token_latency_seconds", "Between outputs.", _SHORT)
        self.per_token = self._histogram("request_time_per_output_token_seconds", "A choice's mean.", _SHORT)
        self.latency = self._histogram("e2e_request_latency_seconds", "Arrival to last token.", _LONG)
        self.prefill_time = self._histogram(
            "request_prefill_time_seconds", "Admission to first token.", _LONG
        )
        self.decode_time = self._histogram("request_decode_time_seconds", "First token to last.", _LONG)

    def _one(self, kind: Any, name: str, text: str, **options: Any) -> Any:
        family = kind(f"thinkgate:{name}", text, ["model_name"], registry=self.registry, **options)
        return family.labels(self._model)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Any:
        return self._one(Histogram, name, text, buckets=buckets)

    def _counters(self, name: str, text: str, label: str, known: Sequence[str]) -> _Counters:
        family = Counter(f"thinkgate:{name}", text, ["model_name", label], registry=self.registry)
        counters = _Counters(family, self._model)
        for value in known:
            counters[value].inc(0)
        return counters

    def record_stats(self, stats: Stats) -> None:
        self.running.set(stats.running)
        self.waiting.set(stats.waiting)
        self.kv_cache_usage.set(stats.kv_cache_usage)
        self.preemptions.inc(stats.preemptions)
        self.cache_queries.inc(stats.prefix_cache_queries)
        self.cache_hits.inc(stats.prefix_cache_hits)
        self.resamples.inc(stats.resamples)
        for (phase, drafts, accepted), count in stats.windows.items():
            if drafts:
                self._record_windows(
                    "answer" if phase >= Phase.ANSWER else "reasoning", drafts, accepted, count
                )
        for histogram, values in (
            (self.draft_length, stats.draft_lengths),
            (self.queue_time, stats.queue_seconds),
            (self.compile_time, stats.compile_seconds),
        ):
            for value in values:
                histogram.observe(value)

    def _record_windows(self, phase: str, drafts: int, accepted: int, count: int) -> None:
        self.windows[phase].inc(count)
        self.drafted[phase].inc(drafts * count)
        self.accepted[phase].inc(accepted * count)
        for position in range(drafts):
            self.drafted_at[str(position)].inc(count)
            self.accepted_at[str(position)].inc(count if position < accepted else 0)


class _Counters(dict[str, Any]):
    """One family's counters by the value of its own label, each looked up once."""

    def __init__(self, family: Counter, model_name: str) -> None:
        super().__init__()
        self._family = family
        self._model = model_name

    def __missing__(self, value: str) -> Any:
        return self.setdefault(value, self._family.labels(self._model, value))


class _PromptTokens:
    """Counted once for each request, so the same call gives the total and the distribution."""

    def __init__(self, total: Counter, sizes: Histogram) -> None:
        self._total, self._sizes = total, sizes

    def inc(self, tokens: int) -> None:
        self._total.inc(tokens)
        self._sizes.observe(tokens)


class _Choices:
    """One request's choices. The longest is recorded once all have finished."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._longest = 0
        # They all start in one turn of the event loop, and the first may finish before the last has started.
        self.unfinished = 1
        asyncio.get_running_loop().call_soon(self.finish, 0)

    def finish(self, tokens: int) -> None:
        self._longest = max(self._longest, tokens)
        self.unfinished -= 1
        if not self.unfinished:
            self._histogram.observe(self._longest)


class Stopwatch:
    """Follows one choice from its admission, and records its latencies and tokens."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._first: float | None = None
        self._last = arrival
        self._tokens = 0
        self._admitted = time.monotonic()
        self._choices = metrics.open_requests.get(arrival) or _Choices(metrics.longest_choice)
        metrics.open_requests[arrival] = self._choices
        self._choices.unfinished += 1

    def record(self, delta: Delta, now: float) -> None:
        metrics = self._metrics
        if delta.tokens:
            if self._first is None:
                self._first = now
                metrics.first_token.observe(now - self._arrival)
                metrics.prefill_time.observe(now - self._admitted)
            else:
                metrics.between_steps.observe(now - self._last)
            self._last = now
            self._tokens += len(delta.tokens)
            metrics.generation_tokens.inc(len(delta.tokens))
        if delta.finish:
            metrics.successes[delta.finish].inc()
            metrics.latency.observe(now - self._arrival)
            metrics.reasoning_cuts.inc(delta.reasoning_cut)
            metrics.second_thoughts.inc(delta.second_thoughts)
            metrics.overruled.inc(len(delta.overruled))
            metrics.choice_tokens.observe(self._tokens)
            metrics.decode_time.observe(now - (self._first or now))
            self._choices.finish(self._tokens)
            if self._first is not None and self._tokens > 1:
                metrics.per_token.observe((now - self._first) / (self._tokens - 1))
