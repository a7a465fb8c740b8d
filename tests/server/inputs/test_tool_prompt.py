import copy

import pytest

from tests.support.calls import OPENAI_TOOLS, assistant_turn, render, template
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.server.inputs.tool_prompt import present_tools, write_calls

CALLS = [("note", {"text": "first"}), ("note_nothing", {})]
CONVERSATION = [
    {"role": "user", "content": "Take notes."},
    assistant_turn(CALLS),
    {"role": "tool", "tool_call_id": "call00000", "content": "RESULT-A"},
    {"role": "tool", "tool_call_id": "call00001", "content": "RESULT-B"},
    {"role": "user", "content": "Go on."},
]
WITHOUT_TOOLS = (
    "smollm2 gemma gemma3 mistral llama3 phi4 lfm2 deepseek_r1_distill deepseekv3 deepseekv3_v5 olmo3_think"
)


@pytest.mark.parametrize("name", WITHOUT_TOOLS.split())
def test_a_template_without_tools_still_shows_tools_calls_and_results(name):
    source, messages = template(name), copy.deepcopy(CONVERSATION)
    form = detect_call_format(source)
    prompt = render(source, *present_tools(form, source, messages, OPENAI_TOOLS))
    wanted = ["About note_nothing", "Take notes.", write_calls(form, CALLS), "RESULT-A", "RESULT-B", "Go on."]
    positions = [prompt.index(text) for text in wanted]
    assert positions == sorted(positions)
    assert "not currently have access" not in prompt
    assert messages == CONVERSATION


def test_the_system_message_is_kept_before_the_tools():
    messages = [{"role": "system", "content": "Be brief."}, CONVERSATION[0]]
    turns, tools = present_tools(find_call_format("described"), template("smollm2"), messages, OPENAI_TOOLS)
    assert tools is None and len(turns) == 2 and turns[0]["content"].startswith("Be brief.\n\nYou can call")


def test_a_template_with_tools_gets_them_untouched():
    presented = present_tools(find_call_format("hermes"), template("qwen3"), CONVERSATION, OPENAI_TOOLS)
    assert presented == (CONVERSATION, OPENAI_TOOLS)


def test_an_earlier_call_that_is_not_json_is_shown_as_it_came():
    messages = [assistant_turn([("note", '{"text": ')])]
    turns, _ = present_tools(find_call_format("described"), "", messages, None)
    assert '"arguments": {"text": }' in turns[0]["content"]


def test_kimi_sees_its_earlier_calls_under_the_ids_that_it_writes():
    turns, _ = present_tools(find_call_format("kimi_k2"), "{{ tools }}", CONVERSATION, OPENAI_TOOLS)
    ids = ["functions.note:0", "functions.note_nothing:1"]
    assert [call["id"] for call in turns[1]["tool_calls"]] == ids
    assert [turn["tool_call_id"] for turn in turns[2:4]] == ids
    assert CONVERSATION[1]["tool_calls"][0]["id"] == "call00000"
