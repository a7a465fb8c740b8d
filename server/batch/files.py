"""A batch's input and output. Each line of the input has at most one result in the output, at any moment.

A result's `id` is a digest of its request and the model. That is how a later run knows what is done, even
if lines were added or moved.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinkgate.server.jsonl import FileError, Journal, Line, read_lines

Json = dict[str, Any]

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
    return "batch_req_" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Results:
    """The output file. Opening it keeps the results that succeeded, so that the rest are tried again."""

    def __init__(self, journal: Journal, requests: list[BatchRequest]) -> None:
        self.failures = Counter[str]()
        """By error code."""
        self.first_failure: str | None = None
        self._journal = journal
        lines = {request.id: request.line for request in requests}
        kept: dict[str, int] = {}
        count = 0
        for count, record in enumerate(journal.recover(), 1):
            ours = str(record.get("id")).startswith("batch_req_")
            if ours and record.get("error"):
                continue
            if not ours or record["id"] not in lines:
                name = repr(record.get("custom_id"))
                raise FileError(
                    f"{journal.path} holds a result ({name:.80}) of another request or model; move it, or name "
                    "another output file."
                )
            kept[record["id"]] = count - 1
        if len(kept) < count:
            journal.keep(kept.values())
        self._lines = [lines[each] for each in kept]
        self.todo = [request for request in requests if request.id not in kept]

    def add(self, request: BatchRequest, status: int, request_id: str | None, body: Json) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status == 200:
            return self._append(request, response, None)
        error = body.get("error") or {}
        self._append(request, response, (error.get("code") or error.get("type"), error.get("message")))

    def refuse(self, request: BatchRequest) -> None:
        self._append(request, None, ("invalid_line", request.problem))

    def sort(self) -> None:
        """Put the results in the order of the input."""
        self._journal.keep(sorted(range(len(self._lines)), key=self._lines.__getitem__))
        self._lines.sort()

    def _append(self, request: BatchRequest, response: Json | None, failure: tuple[Any, Any] | None) -> None:
        error = None
        if failure:
            error = {"code": failure[0], "message": failure[1], "line": request.line}
            self.failures[str(failure[0])] += 1
            self.first_failure = self.first_failure or f"line {request.line}: {failure[1]!r}"
        self._journal.append(
            {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        )
        self._lines.append(request.line)
