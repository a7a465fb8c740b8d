"""What will become of each keyword of a schema, for `POST /v1/schemas/check` and `thinkgate check`.

The report comes from the worker that compiles for serving, under the same limits, so the two agree.
"""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from thinkgate.grammar.constraints import ConstraintError, GrammarSettings, JsonSchema, Tool
from thinkgate.grammar.workers.protocol import Report
from thinkgate.server.api.structured_outputs import unwrap_schema
from thinkgate.server.errors import ApiError

if TYPE_CHECKING:
    from thinkgate.grammar.workers.pool import WorkerPool
    from thinkgate.reasoning.vocabulary import Vocabulary


class Checker:
    def __init__(self, vocabulary: Vocabulary | None, settings: GrammarSettings) -> None:
        """Without a vocabulary, schemas are compiled for single bytes: only the time differs."""
        self._vocabulary, self._settings = vocabulary, settings
        self._lock = threading.Lock()
        self._workers: WorkerPool | None = None

    def report(self, body: bytes) -> dict[str, Any]:
        """Blocks. Raises ValueError if `body` holds no schema; a schema that is refused is a report too."""
        report = self._started().submit("report", (_read(body),), _as_report).result()
        return {
            "served": report.error is None,
            "error": report.error,
            "backend": report.backend,
            "compile_ms": round(report.seconds * 1000, 1),
            "masked": _listed(report.findings.masked),
            "checked_afterwards": _listed(report.findings.checked_afterwards),
            "refused": _listed(report.refused),
            "annotations": _listed(report.findings.annotations),
            "readings": _listed(report.findings.readings),
        }

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _started(self) -> WorkerPool:
        from thinkgate.grammar.vocabulary import TokenizerInfo
        from thinkgate.grammar.workers.pool import WorkerPool

        with self._lock:
            if self._workers is None:
                tokenizer_info = (
                    TokenizerInfo.of(self._vocabulary) if self._vocabulary else TokenizerInfo.of_bytes()
                )
                self._workers = WorkerPool(tokenizer_info, self._settings)
            return self._workers


def read_schema(body: bytes) -> str:
    """The schema in a file as people save it: in UTF-8, -16 or -32, alone or inside a request."""
    found = _read(body)
    return found.parameters if isinstance(found, Tool) else found.schema


def _read(body: bytes) -> JsonSchema | Tool:
    try:
        document = json.loads(body)
        # A schema that was saved from a string field is encoded twice.
        document = json.loads(document) if isinstance(document, str) else document
        found = _unwrapped(document)
        return found if isinstance(found, Tool) else JsonSchema(json.dumps(found))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at") if body.strip() else "it is empty"
        raise ValueError(f"This is not JSON: {cause} at line {error.lineno}, column {error.colno}.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"This is not UTF-8 at byte {error.start}; save it as UTF-8.") from None
    except ApiError as error:
        raise ValueError(error.message) from None
    except RecursionError:
        raise ValueError("This JSON is nested too deeply to be read.") from None


def _unwrapped(document: Any) -> Any:
    match document:
        case {"response_format": dict(inner)} | {"text": {"format": dict(inner)}}:
            return _unwrapped(inner)
        case {"structured_outputs": {"json": schema}}:
            return unwrap_schema(schema)[0]
        case {"tools": [dict(tool)]}:
            return _tool(tool)
        case {"type": "function"} | {"name": str(), "input_schema": _}:
            return _tool(document)
        case (
            {"messages": list()}
            | {"tools": list()}
            | {"model": str(), "input": _}
            | {"type": "structural_tag" | "text"}
        ):
            raise ValueError(
                "This holds no single JSON schema; give a schema, a response_format or one tool."
            )
    return unwrap_schema(document)[0]


def _tool(tool: dict[str, Any]) -> Tool:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    schema = function.get("parameters") or function.get("input_schema") or {}
    return Tool("tool", json.dumps(schema), strict=True in (function.get("strict"), tool.get("strict")))


def _as_report(outcome: Report | ConstraintError) -> Report:
    from thinkgate.grammar.workers.pool import as_refusal

    return outcome if isinstance(outcome, Report) else Report(0, error=str(as_refusal(outcome)))


def _listed(findings: tuple[Any, ...]) -> list[dict[str, Any]]:
    def encodable(text: str | None) -> str | None:
        return text and text.encode(errors="backslashreplace").decode()

    return [
        {name: encodable(getattr(finding, name)) for name in ("keyword", "path", "reason")}
        for finding in findings
    ]
