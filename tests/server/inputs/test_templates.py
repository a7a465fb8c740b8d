"""Published chat templates, against the conversations that real clients send."""

import functools
import re

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.calls import template as published_template
from tests.support.tokenizer import build_tokenizer
from thinkgate.engine.config import StartupError
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.reasoning.formats import Phase, detect_format, find_format
from thinkgate.server.api.tools import read_tools
from thinkgate.server.errors import ApiError
from thinkgate.server.inputs.chat_template import ChatTemplate
from thinkgate.server.inputs.request import Conversation

UNDECIDED, REASONING, ANSWER = Phase.UNDECIDED, Phase.REASONING, Phase.ANSWER
# The first phase with thinking on, and with it off.
PHASES = {
    "qwen3": (UNDECIDED, ANSWER),
    "qwen3_thinking_2507": (REASONING, REASONING),
    "qwen3_5_think": (REASONING, ANSWER),
    "qwen3_coder": (ANSWER, ANSWER),
    "deepseek_r1_distill": (REASONING, REASONING),
    "deepseekv3": (REASONING, REASONING),
    "deepseekv4_1_flash": (REASONING, ANSWER),
    "glm4_7": (REASONING, ANSWER),
    "gemma4_v10": (UNDECIDED, ANSWER),
    "gptoss": (UNDECIDED, UNDECIDED),
    "mistral_medium_3_5": (UNDECIDED, UNDECIDED),
    "olmo3_think": (REASONING, REASONING),
    "llama3_1": (ANSWER, ANSWER),
    "gemma": (ANSWER, ANSWER),
    "smollm2": (ANSWER, ANSWER),
}
USER = {"role": "user", "content": "What does </think> mean? <think>"}
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=build_tokenizer(), bos_token="<|im_start|>", eos_token="<|im_end|>"
)


@functools.cache
def template(name, reasoning=None):
    source = published_template(name)
    form = find_format(reasoning) if reasoning else detect_format(source)
    return ChatTemplate(TOKENIZER, source, form, detect_call_format(source), {})


def turn(role, content, **extra):
    return {"role": role, "content": content, **extra}


@pytest.mark.parametrize("name", PHASES)
def test_the_first_phase_follows_either_switch_and_the_effort(name):
    for thinking, phase in zip((True, False), PHASES[name], strict=True):
        switches = [{"variables": {key: thinking}} for key in ("thinking", "enable_thinking")]
        switches += [{"effort": effort} for effort in (("minimal", "xhigh") if thinking else ("none",))]
        for switch in switches:
            rendered = template(name).render(Conversation([USER], **switch))
            assert (rendered.phase, rendered.thinking_off) == (phase, not thinking), switch


@pytest.mark.parametrize("name", PHASES)
def test_nothing_in_an_agents_conversation_is_dropped(name):
    def call(call_id, arguments):
        return {"id": call_id, "type": "function", "function": {"name": "lookup", "arguments": arguments}}

    calls = [call("a", '{"city": "Mark4"}'), call("b", '{"city": "Mark5')]
    messages = [
        turn("system", "Mark1"),
        turn("system", "Mark2"),
        turn("user", "Mark3"),
        turn("assistant", "Hm.", reasoning="So.", tool_calls=calls),
        turn("tool", "Mark7", tool_call_id="b"),
        turn("tool", "Mark6", tool_call_id="a"),
        turn("assistant", "Done."),
        turn("user", "Mark8"),
        turn("system", "Mark9"),
    ]
    tools = [
        {
            "type": "function",
            "function": {"name": "Mark0", "parameters": {"type": "object", "properties": {}}},
        }
    ]
    text = template(name).render(Conversation(messages, read_tools(tools))).text
    assert [number for number in range(10) if f"Mark{number}" not in text] == []


@pytest.mark.parametrize(
    "name", ["qwen3", "glm4_7", "gemma4", "gptoss", "mistral_medium_3_5", "deepseekv4_1_flash"]
)
def test_reasoning_before_a_call_is_shown_again_with_its_result(name):
    call = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
    messages = [
        USER,
        turn("assistant", "", reasoning="Mark", tool_calls=[call]),
        turn("tool", "1", tool_call_id="a"),
    ]
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]
    assert template(name).render(Conversation(messages, read_tools(tools))).text.count("Mark") == 1


def test_an_effort_becomes_the_nearest_that_the_template_knows():
    def text(name, **switch):
        return template(name).render(Conversation([USER], **switch)).text

    assert '"high"' in text("mistral_medium_3_5", effort="low")
    assert '"high"' in text("mistral_medium_3_5", variables={"thinking": True})
    assert "Reasoning: high" in text("gptoss", effort="max")
    assert "Reasoning: low" in text("gptoss", effort="none")


def test_the_think_format_opens_its_block_unless_thinking_is_off():
    on, off = (template("smollm2", "think").render(Conversation([USER], effort=e)) for e in (None, "none"))
    assert (on.text, on.phase, off.phase) == (off.text + "<think>", REASONING, ANSWER)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "glm4_7"])
@pytest.mark.parametrize(
    ("last", "tail", "phase", "mid_text"),
    [
        (turn("assistant", "The hero is"), "The hero is", ANSWER, True),
        (turn("assistant", "", reasoning="First,"), "<think>\nFirst,", REASONING, True),
        (turn("assistant", "<think>First,"), "<think>First,", REASONING, True),
        (turn("assistant", "<think>So.</think>\n"), "<think>So.</think>\n", ANSWER, False),
        (turn("assistant", "<think>So.</think>It is"), "<think>So.</think>It is", ANSWER, True),
    ],
)
def test_a_continued_message_goes_on_in_the_phase_where_it_stopped(name, last, tail, phase, mid_text):
    rendered = template(name).render(Conversation([turn("user", "Go."), last], continue_final_message=True))
    assert rendered.text.endswith(tail) and rendered.text.count("<think>") <= 1
    assert (rendered.phase, rendered.continues_text) == (phase, mid_text)


def test_a_templates_own_refusal_is_the_clients_error():
    with pytest.raises(ApiError, match="No user query") as caught:
        template("qwen3_5_think").render(Conversation([turn("system", "Hello.")]))
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_template_that_is_not_jinja_stops_start_up():
    with pytest.raises(StartupError, match="line 1"):
        ChatTemplate(TOKENIZER, "{% if %}", None, detect_call_format(""), {})


def test_a_template_that_wants_text_arguments_and_short_ids_gets_them():
    source = (
        "{{ tools }}<tool_call>{% for m in messages %}{{ m.tool_call_id }}{% for call in m.tool_calls or [] %}"
        "{{ raise_exception('Nine!') if call.id | length != 9 }}"
        "{{ call.id + call.function.name + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    call = {"id": "call_0123456789", "type": "function", "function": {"name": "f", "arguments": "{ }"}}
    messages = [USER, turn("assistant", "", tool_calls=[call]), turn("tool", "1", tool_call_id=call["id"])]
    text = (
        ChatTemplate(TOKENIZER, source, None, find_call_format("hermes"), {})
        .render(Conversation(messages))
        .text
    )
    assert re.search(r">(\w{9})f\{ \}\1$", text)
