"""A batch's output file. Each line of the input has at most one result in it, at any moment.

Another job's file is refused and left as it is. A reply that a run replaces is moved to a file beside the output.
"""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from thinkgate.server.batch.origin import Origin
from thinkgate.server.batch.requests import ID_PREFIX, BatchRequest
from thinkgate.server.jsonl import FileError, Journal

Json = dict[str, Any]

_CUT = "reply_cut", "The reply was cut at its token limit; raise max_tokens or --max-model-len."


@dataclass(frozen=True)
class _Stored:
    """What decides the fate of an earlier run's result. The reply itself may be large, and stays on disk."""

    id: str
    custom_id: str | int | None
    sent: bool
    failed: bool
    cut: bool
    run: Json | None
    """Its `Origin`, which earlier releases did not store."""

    @classmethod
    def of(cls, record: Json) -> _Stored:
        """Raises if this command did not write it. Other services' errors name no line of the input."""
        response, error = record["response"], record["error"]
        ours = error["line"] if error else response["status_code"] == 200
        if not (
            ours and record["id"].startswith(ID_PREFIX) and isinstance(record["custom_id"], str | int | None)
        ):
            raise TypeError
        cut, run = bool(response) and _is_cut(response["body"]), record.get("run")
        return cls(record["id"], record["custom_id"], bool(response), bool(error), cut, run and {**run})


class Results:
    """Opening it keeps the results that succeeded, so that failed, edited and new lines are run."""

    def __init__(self, journal: Journal, requests: list[BatchRequest], origin: Origin) -> None:
        self.failures = Counter[str]()
        """By error code."""
        self.first_failure: str | None = None
        self.replaced_path = journal.path.with_name(f"{journal.path.name}.replaced")
        self._journal, self._origin = journal, origin
        by_id = {request.id: request for request in requests}
        try:
            records = [_Stored.of(record) for record in journal.recover()]
        except (LookupError, TypeError, AttributeError):
            raise journal.foreign("a record") from None
        self._check_owner(records, requests)
        kept = {
            record.id: index
            for index, record in enumerate(records)
            if record.id in by_id and not record.failed
        }
        for record in (records[index] for index in kept.values()):
            if record.run and (difference := origin.difference(record.run)):
                raise self._refusal(f"results that were made {difference}", "use the same again")
            if record.cut:  # Earlier releases stored a cut reply as a success.
                self._count(by_id[record.id], _CUT)
        self.num_replaced = self._set_aside(records, set(kept.values()), by_id)
        if len(kept) < len(records):
            journal.keep(kept.values())
        self._lines = [by_id[each].line for each in kept]
        self.todo = [request for request in requests if request.id not in kept]

    def add(self, request: BatchRequest, status: int, request_id: str | None, body: Json) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status == 200:
            return self._append(request, response, _CUT if _is_cut(body) else None)
        error = body.get("error") or {}
        self._append(request, response, (error.get("code") or error.get("type"), error.get("message")))

    def refuse(self, request: BatchRequest) -> None:
        self._append(request, None, ("invalid_line", request.problem))

    def sort(self) -> None:
        """Put the results in the order of the input."""
        self._journal.keep(sorted(range(len(self._lines)), key=self._lines.__getitem__))
        self._lines.sort()

    def _check_owner(self, records: list[_Stored], requests: list[BatchRequest]) -> None:
        """Jobs often share custom ids, so the file must also hold one of this job's requests, or name its input."""
        sent = {request.id for request in requests if not request.problem}
        custom_ids = {request.custom_id for request in requests}
        shares_a_request = any(record.id in sent for record in records)
        for record in records:
            listed, run = record.custom_id in custom_ids, record.run
            if shares_a_request:
                belongs = listed or record.failed
            elif run:
                belongs = run.get("input") == self._origin.input and (
                    (listed and (record.failed or not self._origin.difference(run))) or not record.sent
                )
            else:  # Earlier releases did not name the input.
                belongs = record.failed and (listed or not record.sent)
            if not belongs:
                raise self._refusal(f"a result ({record.custom_id!r:.80}) of another job or model", "move it")

    def _set_aside(self, records: list[_Stored], kept: set[int], by_id: dict[str, BatchRequest]) -> int:
        """Saves each record that is about to go, except an error whose request is simply sent again."""
        going = {
            index
            for index, record in enumerate(records)
            if index not in kept and record.sent and (record.cut or record.id not in by_id)
        }
        if going:
            with self.replaced_path.open("ab") as file:
                file.writelines(self._journal.line(index).rstrip() + b"\n" for index in sorted(going))
                file.flush()
                os.fsync(file.fileno())
        return len(going)

    def _refusal(self, what: str, advice: str) -> FileError:
        return FileError(f"{self._journal.path} holds {what}; {advice}, or name another output file.")

    def _count(self, request: BatchRequest, failure: tuple[Any, Any]) -> None:
        self.failures[str(failure[0])] += 1
        self.first_failure = self.first_failure or f"line {request.line}: {failure[1]!r}"

    def _append(self, request: BatchRequest, response: Json | None, failure: tuple[Any, Any] | None) -> None:
        error = None
        if failure:
            error = {"code": failure[0], "message": failure[1], "line": request.line}
            self._count(request, failure)
        record = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        self._journal.append(record | {"run": asdict(self._origin)})
        self._lines.append(request.line)


def _is_cut(body: Json) -> bool:
    """In the form of any route."""
    return (
        any(choice.get("finish_reason") == "length" for choice in body.get("choices") or ())
        or body.get("status") == "incomplete"
        or body.get("stop_reason") in ("max_tokens", "model_context_window_exceeded")
    )
