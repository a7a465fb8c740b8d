import copy
import json

import pytest

from tests.support.calls import OPENAI_TOOLS, assistant_turn, template
from tests.support.templates import SMOLLM3_LIKE, compiled, published, turn
from tests.support.tool_definitions import read_tools
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.inputs.tool_prompt import write_calls

TOOLS = read_tools(OPENAI_TOOLS)
CALLS = [("note", {"text": "first"}), ("note_nothing", {})]
CONVERSATION = [
    turn("user", "Take notes."),
    assistant_turn(CALLS, json.dumps),
    turn("tool", "RESULT-A", tool_call_id="call00000"),
    turn("tool", "RESULT-B", tool_call_id="call00001"),
    turn("user", "Go on."),
]
WITHOUT_TOOLS = (
    "smollm2 gemma gemma3 mistral llama3 phi4 lfm2 deepseek_r1_distill deepseekv3 deepseekv3_v5 olmo3_think"
)


def prompt_with(name, schema):
    tools = read_tools([{"name": "f", "parameters": schema}])
    return published(name).render(Conversation([turn("user", "Go.")], tools)).text


@pytest.mark.parametrize("name", WITHOUT_TOOLS.split())
def test_a_template_without_tools_still_shows_tools_calls_and_results(name):
    messages, form = copy.deepcopy(CONVERSATION), detect_call_format(template(name))
    prompt = published(name).render(Conversation(messages, TOOLS)).text
    wanted = ["About note_nothing", "Take notes.", write_calls(form, CALLS), "RESULT-A", "RESULT-B", "Go on."]
    positions = [prompt.index(text) for text in wanted]
    assert positions == sorted(positions)
    assert "not currently have access" not in prompt
    assert messages == CONVERSATION


def test_calls_that_a_template_drops_are_written_in_and_the_rest_is_left_to_it():
    prompt = compiled(SMOLLM3_LIKE).render(Conversation(CONVERSATION, TOOLS)).text
    calls = write_calls(find_call_format("hermes"), CALLS)
    assert f"assistant\n{calls}<|im_end|><|im_start|>user\nRESULT-A<" in prompt
    assert prompt.count("About note_nothing") == 1 and "You can call tools" not in prompt


def test_a_template_that_only_mentions_tools_gets_them_described():
    source = (
        "{# tools <tool_call> #}{% set unused = tools %}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    assert "About note_nothing" in compiled(source).render(Conversation(CONVERSATION, TOOLS)).text


def test_the_system_message_is_kept_before_the_tools():
    messages = [turn("system", "Be brief."), CONVERSATION[0]]
    assert "Be brief.\n\nYou can call" in published("smollm2").render(Conversation(messages, TOOLS)).text


def test_a_template_with_tools_gets_them_untouched():
    prompt = published("qwen3").render(Conversation(CONVERSATION, TOOLS)).text
    assert all(json.dumps(tool) in prompt for tool in OPENAI_TOOLS) and "You can call tools" not in prompt


def test_an_earlier_call_that_is_not_json_is_shown_as_it_came():
    messages = [CONVERSATION[0], assistant_turn([("note", '{"text": ')])]
    assert '"arguments": {"text": }' in published("smollm2").render(Conversation(messages)).text


def test_kimi_sees_its_earlier_calls_under_the_ids_that_it_writes():
    source = (
        "<|tool_calls_section_begin|>{{ tools }}{% for m in messages %}[{{ m.tool_call_id }}]{{ m.content }}"
        "{% for call in m.tool_calls or [] %}({{ call.id }}){{ call.function }}{% endfor %}{% endfor %}"
    )
    prompt = compiled(source).render(Conversation(CONVERSATION, TOOLS)).text
    for call_id in ("functions.note:0", "functions.note_nothing:1"):
        assert f"({call_id})" in prompt and f"[{call_id}]" in prompt


@pytest.mark.parametrize("name", ["gemma4", "gptoss"])
def test_a_template_that_paraphrases_schemas_sees_through_references_and_optionals(name):
    size = {"type": "string", "enum": ["small", "large"]}
    as_pydantic_writes = {
        "properties": {
            "a": {"$ref": "#/$defs/Size"},
            "b": {"allOf": [{"$ref": "#/$defs/Size"}], "description": "Its size"},
            "c": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Size"}}, {"type": "null"}]},
        },
        "$defs": {"Size": size},
    }
    by_hand = {
        "a": size,
        "b": size | {"description": "Its size"},
        "c": {"type": "array", "items": size, "nullable": True},
    }
    prompt = prompt_with(name, as_pydantic_writes)
    assert prompt == prompt_with(name, {"properties": by_hand}) and prompt.count("large") == 3


@pytest.mark.parametrize("default", [None, 2])
def test_gpt_oss_shows_an_enum_whose_default_is_not_a_string(default):
    prompt = prompt_with("gptoss", {"properties": {"a": {"enum": [2, None], "default": default}}})
    assert f"a?: number, // default: {json.dumps(default)}" in prompt


def test_references_that_recur_or_multiply_are_inlined_only_so_far():
    def pair(reference):
        return {
            "type": "object",
            "description": "x" * 2000,
            "properties": {key: {"$ref": reference} for key in "ab"},
        }

    doubling = {f"d{level}": pair(f"#/$defs/d{level + 1}") for level in range(60)} | {"d60": pair("#")}
    assert 1 << 19 < len(prompt_with("gemma4", pair("#/$defs/d0") | {"$defs": doubling})) < 1 << 21
    assert "a?: object" in prompt_with("gptoss", pair("#"))
