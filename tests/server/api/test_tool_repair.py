"""Tools are repaired in a worker, so no schema can hold one of the HTTP process's threads past a deadline."""

from contextlib import closing

import pytest

from tests.support.serving import chat, engine_request
from thinkgate.grammar.constraints import GrammarSettings
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.pool import WorkerPool
from thinkgate.server.api import tool_repair
from thinkgate.server.errors import ApiError


def test_a_repair_that_passes_its_deadline_is_refused_and_names_the_tools(model, monkeypatch):
    faults = {str(number): {"minLength": [number]} for number in range(20_000)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": faults}}}
    with closing(WorkerPool(TokenizerInfo.of_bytes(), GrammarSettings(compile_seconds=0.05))) as workers:
        monkeypatch.setattr(tool_repair, "_workers", lambda: workers)
        with pytest.raises(ApiError, match="took longer than") as refusal:
            engine_request(model, chat(tools=[tool]))
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
