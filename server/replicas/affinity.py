"""Which replica has most to gain from a request: one that has seen its prefix, or else its schema.

This is only a guess at what the replicas' caches hold. A wrong guess costs time, and changes no reply.
"""

from __future__ import annotations

import json
import random
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

_FIRST_PREFIX_BYTES = 256
_GROWTH = 1.25
_MAX_HASHES = 16384
# A replica is passed over once its load is this much above the least busy one's.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4

_PROMPT_FIELDS = ("tools", "instructions", "messages", "input", "prompt")
_CONSTRAINT_FIELDS = (
    "response_format",
    "structured_outputs",
    "json_schema",
    "grammar",
    "regex",
    "text",
    "output_config",
    "output_format",
    "tools",
)


@dataclass(frozen=True)
class RoutingKey:
    """Hashes that stand for a request. The router keeps these, and none of its text."""

    prefixes: tuple[bytes, ...] = ()
    """Of ever longer prefixes of the prompt. They grow geometrically, so a long prompt has few."""
    schema: bytes = b""

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> RoutingKey:
        # Tenants with different salts share no cached prefix, so they share no hash.
        running = blake2b(json.dumps(request.get("cache_salt")).encode(), digest_size=8)
        prompt = _fields(request, _PROMPT_FIELDS)
        prefixes, start, end = [], 0, _FIRST_PREFIX_BYTES
        while end <= len(prompt):
            running.update(prompt[start:end])
            prefixes.append(running.digest())
            start, end = end, int(end * _GROWTH)
        schema = _fields(request, _CONSTRAINT_FIELDS)
        return cls(tuple(prefixes), schema and blake2b(schema, digest_size=8).digest())


def _fields(request: Mapping[str, Any], names: tuple[str, ...]) -> bytes:
    texts = (json.dumps(request[name], ensure_ascii=False) for name in names if request.get(name))
    return "".join(texts).encode(errors="replace")


class Affinity:
    def __init__(self) -> None:
        self._seen: dict[str, OrderedDict[bytes, None]] = {}

    def rank(self, routing_key: RoutingKey, loads: Mapping[str, int]) -> list[str]:
        """The replicas of `loads`, which counts their open requests, from the best to the worst."""
        max_load = min(loads.values(), default=0) * _LOAD_FACTOR + _LOAD_SLACK

        def score(replica: str) -> tuple[Any, ...]:
            seen, load = self._seen.get(replica, ()), loads[replica]
            if load > max_load:
                return (-load,)
            shared, has_schema = (
                sum(digest in seen for digest in routing_key.prefixes),
                routing_key.schema in seen,
            )
            first = routing_key.prefixes[0] if routing_key.prefixes else routing_key.schema
            if first and not (shared or has_schema):
                # Rendezvous hashing, so that several fronts send a new prefix to the same replica.
                return (0, blake2b(first + replica.encode()).digest())
            return (1, shared, has_schema, -load, random.random())

        return sorted(loads, key=score, reverse=True)

    def record(self, routing_key: RoutingKey, replica: str) -> None:
        seen = self._seen.setdefault(replica, OrderedDict())
        # The shortest prefix goes in last, so that it is the last to be forgotten.
        for digest in filter(None, (*reversed(routing_key.prefixes), routing_key.schema)):
            seen[digest] = None
            seen.move_to_end(digest)
        while len(seen) > _MAX_HASHES:
            seen.popitem(last=False)

    def keep_only(self, replicas: set[str]) -> None:
        self._seen = {replica: seen for replica, seen in self._seen.items() if replica in replicas}
