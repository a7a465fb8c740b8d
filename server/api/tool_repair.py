"""Has the schemas of a request's tools repaired in a worker process, under one deadline for them all.

The prompt, the call parser and the grammar then read the same schema.
"""

from __future__ import annotations

import atexit
import json
import threading
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from thinkgate.grammar.constraints import ConstraintError, GrammarSettings
from thinkgate.server.api.structured_outputs import json_text
from thinkgate.server.errors import ApiError
from thinkgate.server.inputs.request import ToolDefinition

if TYPE_CHECKING:
    from thinkgate.grammar.workers.pool import WorkerPool

DEADLINE_SECONDS = 5.0

_starting = threading.Lock()


def repaired(definitions: Iterable[ToolDefinition]) -> tuple[ToolDefinition, ...]:
    """Each tool that is not strict gets the schema that its own evidently means. Blocks."""
    definitions = tuple(definitions)
    sent = list(dict.fromkeys(each.tool.parameters for each in definitions if not each.tool.strict))
    if not sent:
        return definitions
    with _starting:
        workers = _workers()
    outcome = workers.submit("repair", (sent,), lambda outcome: outcome).result()
    if isinstance(outcome, ConstraintError):
        raise ApiError(
            f"Reading the tools' schemas failed ({outcome}); make them smaller or simpler.", "tools"
        )
    meant = dict(zip(sent, outcome, strict=True))
    return tuple(
        each if each.tool.strict else _with(each, meant[each.tool.parameters]) for each in definitions
    )


def _with(definition: ToolDefinition, parameters: str | None) -> ToolDefinition:
    if parameters is None:
        return definition
    schema = json.loads(parameters)
    tool = replace(definition.tool, parameters=json_text(schema, "tools"))
    return replace(definition, tool=tool, parameters=schema)


@cache
def _workers() -> WorkerPool:
    """Repair needs no model and no settings, so one pool serves the whole process, from its first tool on."""
    from thinkgate.grammar.vocabulary import TokenizerInfo
    from thinkgate.grammar.workers.pool import WorkerPool

    workers = WorkerPool(TokenizerInfo.of_bytes(), GrammarSettings(compile_seconds=DEADLINE_SECONDS))
    atexit.register(workers.close)
    return workers
