"""A batch's input file.

A request's `id` is a digest of it and the model. That is how a later run knows what is done, even if lines were
added or moved.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinkgate.server.jsonl import FileError, Line, read_lines

Json = dict[str, Any]

ID_PREFIX = "batch_req_"
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


@dataclass(frozen=True)
class BatchRequest:
    id: str
    line: int
    custom_id: str | int | None
    url: str = ""
    body: bytes = b""
    problem: str | None = None
    """Why the line cannot be sent."""


def read_requests(path: Path, model: str) -> list[BatchRequest]:
    first_lines: dict[str | int, int] = {}
    requests = [_request(line, model, first_lines) for line in read_lines(path)]
    if not requests:
        raise FileError(f"{path} holds no request.")
    if all(request.problem for request in requests):
        raise FileError(f"No line of {path} is a batch request. {requests[0].problem}")
    return requests


def _request(line: Line, model: str, first_lines: dict[str | int, int]) -> BatchRequest:
    custom_id = None
    try:
        row = line.parse()
        if type(row.get("custom_id")) not in (str, int) or row["custom_id"] == "":
            raise ValueError("has no custom_id; give each line a string of its own")
        custom_id = row["custom_id"]
        if (first := first_lines.setdefault(custom_id, line.number)) != line.number:
            raise ValueError(f"has the custom_id of line {first}; give each line its own")
        url, body = _url(row), _body(row)
    except ValueError as error:
        return BatchRequest(_id(line.number), line.number, custom_id, problem=f"Line {line.number} {error}.")
    return BatchRequest(_id(model, custom_id, url, body), line.number, custom_id, url, body.encode())


def _url(row: Json) -> str:
    if str(row.get("method") or "POST").strip().upper() != "POST":
        raise ValueError(f"has the method {row['method']!r:.40}; only POST is run")
    # Azure's files leave out the version.
    url = "/v1/" + str(row.get("url")).strip().strip("/").removeprefix("v1/")
    if url not in ROUTES:
        raise ValueError(f"has the url {row.get('url')!r:.80}; use one of {', '.join(ROUTES)}")
    return url


def _body(row: Json) -> str:
    if not isinstance(row.get("body"), dict):
        raise ValueError("has no body; give the request there, as a JSON object")
    return json.dumps(
        {key: value for key, value in row["body"].items() if key not in ("stream", "stream_options")}
    )


def _id(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
