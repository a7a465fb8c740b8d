"""What every request passes through: its id and log line, and the API key.

Both are plain ASGI middleware, since Starlette's `BaseHTTPMiddleware` hides a client's disconnect.
"""

from __future__ import annotations

import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from thinkgate.server.errors import ApiError, is_anthropic

logger = logging.getLogger("thinkgate.server.requests")

_HEALTH = ("/health", "/health/live", "/health/ready")
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
CLIENT_LEFT = 499


@dataclass
class Record:
    """One request's log line. Notes are counts and our own words, never a client's or the model's text."""

    id: str
    status: int = CLIENT_LEFT
    notes: dict[str, object] = field(default_factory=dict)


def record_of(scope: Scope) -> Record:
    record: Record = scope["thinkgate.record"]
    return record


def default_salt(scope: Scope) -> str:
    """The digest of the request's API key, so that one key's requests learn nothing from another's cache hits."""
    return str(scope.get("thinkgate.salt", ""))


def _route(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", "").rstrip("/")) or "/"


class RequestLog:
    def __init__(self, app: ASGIApp, enabled: bool) -> None:
        self.app = app
        self.enabled = enabled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        record = Record(given if _PLAIN_ID.fullmatch(given) else f"req-{secrets.token_hex(12)}")
        scope["thinkgate.record"] = record
        start = time.monotonic()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                names = [b"x-request-id", *([b"request-id"] if is_anthropic(scope["path"]) else [])]
                message["headers"] = [*message.get("headers", ()), *((n, record.id.encode()) for n in names)]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            if self.enabled:
                _log(scope, record, time.monotonic() - start)


def _log(scope: Scope, record: Record, seconds: float) -> None:
    polled = _route(scope) in (*_HEALTH, "/metrics") and record.status == 200
    notes = "".join(f" {name}={value}" for name, value in record.notes.items())
    line = (
        f"id={record.id} {scope['method']} {quote(scope['path'][:200])} {record.status} {seconds:.3f}s{notes}"
    )
    logger.log(logging.DEBUG if polled else logging.INFO, "%s", line)


class RequireKey:
    """Only the health routes and the playground's static page are open."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self.app = app
        # Digests have one length, so comparing them does not give away a key's.
        self.digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _route(scope) in ("/", *_HEALTH):
            return await self.app(scope, receive, send)
        if digest := self._key_digest(scope):
            scope["thinkgate.salt"] = digest.hex()
            return await self.app(scope, receive, send)
        message = (
            "The API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )
        await ApiError(message, status=401, code="invalid_api_key").response(scope["path"])(
            scope, receive, send
        )

    def _key_digest(self, scope: Scope) -> bytes | None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(key.encode("latin-1").strip()).digest() for key in keys]
        valid = [digest for digest in digests for known in self.digests if hmac.compare_digest(digest, known)]
        return valid[0] if valid else None
