"""Published chat templates, against the conversations that real clients send."""

import re

import pytest

from tests.support.calls import template as source_of
from tests.support.serving import TEMPLATE, WEATHER, chat, engine_request, load_model, prompt_of, write_model
from tests.support.templates import PUBLISHED, SMOLLM3_LIKE, TOKENIZER, compiled, turn
from tests.support.templates import published as template
from tests.support.tokenizer import build_tokenizer
from tests.support.tool_definitions import read_tools
from thinkgate.engine.config import StartupError
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.reasoning.formats import Phase, detect_format
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.errors import ApiError
from thinkgate.server.inputs.chat_template import ChatTemplate
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.inputs.turn_markup import TurnMarkup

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
    "deepseek_v32": (REASONING, ANSWER),
    "deepseek_v4": (REASONING, ANSWER),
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
CALL = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": '{"city": "Mark3"}'}}
CALLING, RESULT = turn("assistant", "", tool_calls=[CALL]), turn("tool", "Mark4", tool_call_id="a")
CITY = {"properties": {"city": {"$ref": "#/$defs/City"}}, "$defs": {"City": {"enum": ["Mark1"]}}}
LOOKUP = read_tools([{"name": "lookup", "description": "Mark0", "parameters": CITY}])
ODD_HISTORIES = {
    "no user": [turn("system", "Mark2")],
    "no user before a call": [turn("system", "Mark2"), CALLING, RESULT],
    "the assistant first": [turn("system", "Mark2"), turn("assistant", "Mark3"), turn("user", "Mark4")],
    "two users": [turn("user", "Mark2"), turn("user", "Mark3")],
    "two assistants": [USER, turn("assistant", "Mark2"), turn("assistant", "Mark3"), turn("user", "Mark4")],
    "an empty assistant": [turn("user", "Mark2"), turn("assistant", ""), turn("user", "Mark3")],
    "a result with no call": [turn("user", "Mark2"), RESULT],
    "a call with no result": [turn("user", "Mark2"), CALLING, turn("user", "Mark4")],
    "text around a call": [USER, CALLING | {"content": "Mark2"}, RESULT, turn("user", "Mark5")],
}


def marks(value):
    return re.findall(r"Mark\d", str(value))


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_template_shows_the_tools_the_call_and_the_result(name):
    prompt = template(name).render(Conversation([turn("user", "Mark2"), CALLING, RESULT], LOOKUP)).text
    assert set(marks(prompt)) == {f"Mark{number}" for number in range(5)}
    assert (
        marks(prompt)[-2:] == ["Mark3", "Mark4"]
        and prompt.count("Mark3") == 1
        and prompt.count("lookup") >= 2
    )


@pytest.mark.parametrize("name", [*PHASES, "mistral", "mistral_large_4", "cohere"])
def test_an_irregular_history_is_served_and_loses_nothing(name):
    for case, messages in ODD_HISTORIES.items():
        for tools in ((), LOOKUP):
            prompt = template(name).render(Conversation(messages, tools)).text
            assert set(marks(prompt)) == set(marks([messages, *(t.for_template() for t in tools)])), case


@pytest.mark.parametrize("name", PHASES)
def test_a_late_system_message_leaves_the_prompt_before_it_alone(name):
    earlier = [turn("system", "Mark2"), USER, CALLING, RESULT]
    before, after = (
        template(name).render(Conversation(messages, LOOKUP)).text
        for messages in (earlier, [*earlier, turn("system", "Mark5")])
    )
    assert after.startswith(before[: before.index("Mark4")]) and marks(after)[-1] == "Mark5"


@pytest.mark.parametrize(
    ("source", "padding", "starts"),
    [
        (source_of("qwen3"), ("\n", "\n\n"), ["<|im_start|>"]),
        (SMOLLM3_LIKE, ("\n", "\n"), ["<|im_start|>"]),
        (source_of("deepseek_r1_distill"), ("\n", ""), ["<｜Assistant｜>", "<｜User｜>"]),
        (source_of("gemma4"), ("\n", ""), ["<|turn>"]),
        (source_of("glm4_7"), ("", ""), ["<|assistant|>", "<|user|>"]),
        (source_of("llama3_1"), ("", ""), ["<|start_header_id|>"]),
        (source_of("gptoss"), ("", ""), []),
    ],
    ids=["qwen3", "smollm3", "r1", "gemma4", "glm", "llama", "gpt-oss"],
)
def test_probes_find_the_markers_whitespace_and_the_tokens_that_open_a_turn(source, padding, starts):
    tokenizer = build_tokenizer(control=sorted(set(re.findall(r"<[|｜][^<>' ]+>|<\w+\|>", source))))
    ends = ("<|im_end|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|eot_id|>", "<|return|>", "<|call|>")
    vocabulary = Vocabulary.from_tokenizer(tokenizer, filter(None, map(tokenizer.token_to_id, ends)))
    markup = TurnMarkup.probe(compiled(source).apply, vocabulary, detect_format(source))
    assert markup == TurnMarkup(padding, tuple(map(tokenizer.token_to_id, starts)))


def test_a_checkpoints_tool_use_template_serves_requests_with_tools(tmp_path):
    default = "{% for m in messages %}default:{{ m.content }}{% endfor %}"
    named = [{"name": "default", "template": default}, {"name": "tool_use", "template": TEMPLATE}]
    model = load_model(write_model(tmp_path, named))
    assert prompt_of(model, chat()) == "default:Count."
    assert prompt_of(model, chat(tools=[WEATHER])).startswith("<|im_start|>tools\nweather")
    assert engine_request(model, chat(tools=[WEATHER])).constraint.call_format == "hermes"
    overridden = load_model(tmp_path, "--chat-template", default.replace("default", "own"))
    assert prompt_of(overridden, chat(tools=[WEATHER])).startswith("own:")


@pytest.mark.parametrize("name", PHASES)
def test_the_first_phase_follows_either_switch_and_the_effort(name):
    for thinking, phase in zip((True, False), PHASES[name], strict=True):
        switches = [{"variables": {key: thinking}} for key in ("thinking", "enable_thinking")]
        switches += [{"effort": effort} for effort in (("minimal", "xhigh") if thinking else ("none",))]
        for switch in switches:
            rendered = template(name).render(Conversation([USER], **switch))
            assert (rendered.phase, rendered.thinking_off) == (phase, not thinking), switch


@pytest.mark.parametrize("name", PHASES)
def test_nothing_in_an_agents_conversation_is_dropped_and_results_follow_the_order_of_the_calls(name):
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
    assert text.index("Mark6") < text.index("Mark7")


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
    with pytest.raises(ApiError, match="reasoning_effort") as caught:
        template("mistral_medium_3_5").render(Conversation([USER], variables={"reasoning_effort": "odd"}))
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_template_that_is_not_jinja_stops_start_up():
    with pytest.raises(StartupError, match="line 1"):
        ChatTemplate(TOKENIZER, "{% if %}", None, detect_call_format(""), {})


def test_a_template_that_wants_text_arguments_and_short_ids_gets_them():
    source = (
        "{{ tools }}<tool_call>{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}"
        "{% for call in m.tool_calls or [] %}"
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
    assert re.search(r">(\w{9})f\{ \}1\1$", text)
