"""A tiny DeepSeek-V4 with the published names, dtypes and config keys, under vLLM's flags for it."""

import json

import pytest
from jsonschema import validate

from tests.support.calls import parse
from tests.support.published import save_v4
from tests.support.scripted import generate
from tests.support.serving import chat, engine_request, load_model
from thinkgate.engine.startup import load

FLAGS = """--device cpu --max-model-len 4096 --tensor-parallel-size 2 --kv-cache-dtype fp8
    --max-num-batched-tokens 256
    --speculative-config {"method":"mtp","num_speculative_tokens":2,"adaptive":false}"""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
THINKING = {"thinking_token_budget": 6, "reasoning_budget_message": "", "reasoning_effort": "low"}
PLAIN = {"reasoning_effort": "none", "max_tokens": 6, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
BODIES = [
    chat(" ".join(map(str, range(400))), **PLAIN),
    chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}, **THINKING),
    chat(tools=[TOOL], tool_choice="required", parallel_tool_calls=False, **THINKING),
]


@pytest.mark.slow
def test_on_two_ranks_with_mtp_it_chats_thinks_calls_a_tool_gives_valid_json_and_finds_its_last_turn(
    tmp_path, monkeypatch
):
    drivers, start = [], load.Driver
    monkeypatch.setattr(load, "Driver", lambda *arguments: drivers.append(start(*arguments)) or drivers[0])
    model = load_model(save_v4(tmp_path), *FLAGS.split(), max_model_len=4096)
    requests, stats = [engine_request(model, body) for body in BODIES], []
    core = load.build_core(model.settings.engine)
    try:
        replies = generate(core, requests, stats)
        turns = [*BODIES[0]["messages"], {"role": "assistant", "content": replies[0].answer}]
        following = engine_request(model, chat([*turns, {"role": "user", "content": "More."}], **PLAIN))
        (second,) = generate(core, [following])
    finally:
        core.requests.close()
        drivers[0].close()
    assert "on 2 ranks" in core.info.summary and "windows that free their blocks" in core.info.summary
    first_turn = len(requests[0].prompt_token_ids) + len(replies[0].ids)
    assert second.last.cached_tokens >= 0.9 * first_turn
    assert any(drafts for report in stats for _, drafts, _ in report.windows)
    plain, answered, called = replies
    assert plain.answer and not plain.reasoning and answered.reasoning and called.reasoning
    _, [(name, arguments)], error = parse(requests[2].constraint, [called.answer.encode()])
    assert (name, error) == ("f", None)
    for value in (json.loads(answered.answer), arguments):
        validate(value, SCHEMA)
