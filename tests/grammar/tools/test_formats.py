"""One row for each model family, held against its published chat template where there is one."""

import json
from dataclasses import dataclass, field

import pytest

from tests.support.calls import (
    NOTE,
    OPENAI_TOOLS,
    assistant_turn,
    awkward_calls,
    bytewise,
    parse,
    render,
    template,
    use_of,
)
from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import GrammarSettings, JsonSchema
from thinkgate.grammar.tools import CALL_FORMATS, detect_call_format, find_call_format
from thinkgate.reasoning.formats import FORMATS, Phase, detect_format, find_format, first_phase
from thinkgate.server.inputs.tool_prompt import write_calls

UNDECIDED, REASONING, ANSWER = Phase.UNDECIDED, Phase.REASONING, Phase.ANSWER
THINK = ("<think>", "</think>")
QWEN = (*THINK, "<tool_call>", "</tool_call>")
GLM = (*QWEN, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
DSML = (*THINK, "｜DSML｜")
DEEPSEEK = tuple(
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
KIMI = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
SEED = ("<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>")
MISTRAL = ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]")
GEMMA = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
HARMONY = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>")
ON, OFF = {"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}


@dataclass(frozen=True)
class Family:
    reasoning: str | None
    calls: str
    """Its call format, or "described" for a model that has none of its own."""
    template: str | None = None
    """The name of a file in trl's collection, or of a built-in template."""
    on: Phase = REASONING
    """Where that template starts a reply with thinking on, and then with it off."""
    off: Phase = ANSWER
    added: tuple[str, ...] = THINK
    """The markers that are tokens of their own, and then those that are control tokens."""
    control: tuple[str, ...] = ()
    switches: tuple[dict, dict] = field(default=(ON, OFF))
    writes_calls: bool = True
    """The template renders an earlier call, which is then the model's own way of writing it."""


FAMILIES = {
    "qwen3": Family("qwen3", "hermes", "qwen3", on=UNDECIDED, added=QWEN),
    "qwen3-thinking": Family("qwen3", "hermes", "qwen3_thinking_2507", off=REASONING, added=QWEN),
    "qwen3.5": Family("qwen3", "qwen3_xml", "qwen3_5_think", added=QWEN),
    "qwen3-coder": Family(None, "qwen3_xml", "qwen3_coder", on=ANSWER, added=QWEN),
    "nemotron": Family("qwen3", "qwen3_xml", "nemotron_3_nano", added=QWEN),
    "r1": Family("deepseek_r1", "deepseek_v3", "deepseekv3", off=REASONING, control=DEEPSEEK),
    "r1-distill": Family(
        "deepseek_r1", "described", "deepseek_r1_distill", off=REASONING, writes_calls=False
    ),
    "v3.1": Family("deepseek_v3", "deepseek_v31", "deepseekv3_v5", control=DEEPSEEK),
    "v3.2": Family("deepseek_v32", "deepseek_v32", "deepseek_v32", added=DSML),
    "v4": Family("deepseek_v4", "deepseek_v4", "deepseek_v4", added=DSML),
    "v4.1": Family("deepseek_v4", "deepseek_v41", "deepseekv4_1_flash", added=DSML),
    "glm4.5": Family("glm47", "glm47", "glm4moe", on=UNDECIDED, added=GLM),
    "glm4.7": Family("glm47", "glm47", "glm4_7", added=GLM),
    "glm5.3": Family("glm47", "glm47", "glm5_3", off=REASONING, added=GLM),
    "kimi": Family("kimi_k2", "kimi_k2", on=UNDECIDED, control=KIMI),
    "seed-oss": Family("seed_oss", "seed_oss", on=UNDECIDED, added=SEED),
    "minimax": Family(
        "minimax_m2", "minimax_m2", added=(*THINK, "<minimax:tool_call>", "</minimax:tool_call>")
    ),
    "mistral": Family(
        *("mistral", "mistral", "mistral_medium_3_5", UNDECIDED, UNDECIDED, (), MISTRAL),
        switches=({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    ),
    "gemma4": Family("gemma4", "gemma4", "gemma4_v10", on=UNDECIDED, added=(), control=GEMMA),
    "olmo3-think": Family("olmo3", "olmo3", "olmo3_think", off=REASONING, added=(), writes_calls=False),
    "olmo3-instruct": Family(None, "olmo3", "olmo3_instruct", on=ANSWER, added=()),
    "gpt-oss": Family("openai_gptoss", "openai", "gptoss", UNDECIDED, UNDECIDED, (), HARMONY),
    "llama3.1": Family(None, "llama3_json", "llama3_1", on=ANSWER, added=(), control=("<|python_tag|>",)),
    "smollm2": Family("think", "described", added=()),
}
QUESTION = {"role": "user", "content": "Is <think> closed by </think>"}
WINDOW = 4


def families(wanted=lambda family: True):
    rows = [pytest.param(family, id=name) for name, family in FAMILIES.items() if wanted(family)]
    return pytest.mark.parametrize("family", rows)


def as_the_model_writes(family, calls):
    """`calls` as the family's template writes them, if it does."""
    form = find_call_format(family.calls)
    if not (family.template and family.writes_calls):
        return write_calls(form, calls)
    # DeepSeek's templates take arguments as text.
    turn = assistant_turn(calls, json.dumps) if family.control == DEEPSEEK else assistant_turn(calls)
    text = render(template(family.template), [QUESTION, turn], OPENAI_TOOLS, prompt=False)
    text = text[text.index(QUESTION["content"]) :]
    start = min(text.index(trigger) for trigger in form.triggers(["note"]) if trigger in text)
    last = form.end or form.tail or "}"
    return text[start : text.rindex(last) + len(last)]


def test_every_format_has_a_family():
    assert {family.calls for family in FAMILIES.values()} == {form.name for form in CALL_FORMATS}
    assert {family.reasoning for family in FAMILIES.values()} == {None, *(form.name for form in FORMATS)}


@families(lambda family: family.template)
def test_the_template_shows_its_formats_and_the_first_phase(family):
    source = template(family.template)
    form = detect_format(source)
    assert (form and form.name, detect_call_format(source).name) == (family.reasoning, family.calls)
    phases = [first_phase(form, render(source, [QUESTION], **switches)) for switches in family.switches]
    assert phases == [family.on, family.off]


@families()
def test_calls_with_closing_tags_in_their_strings_parse_the_same_under_every_chunking(family):
    form = find_call_format(family.calls)
    calls = awkward_calls(form)
    data = as_the_model_writes(family, calls).encode()
    for chunks in (bytewise(data), *([data[:at], data[at:]] for at in range(len(data)))):
        assert parse(use_of(form), chunks) == (b"", calls, None)


def replies_to_write(family):
    """(constraint, what follows the thought, the answer in it)"""
    reasoning, form = family.reasoning and find_format(family.reasoning), find_call_format(family.calls)
    end = reasoning.end if reasoning else ""
    header = "".join(reasoning.answer_headers[:1]) if reasoning else ""
    values = {"count": 3, "nested": {"items": ["x"]}, "size": "small", "text": "a </think> b"}
    section, answer = as_the_model_writes(family, [("note", values)]), json.dumps(values)
    yield JsonSchema(json.dumps(NOTE)), f"{end}\n\n{header}{answer}", answer
    yield use_of(form), f"{end}\n\n{section}", section
    if reasoning and reasoning.call_opener_ends_reasoning:
        yield use_of(form, choice="required"), section, section


@families(lambda family: family.reasoning)
def test_reasoning_ends_at_every_slot_of_a_window(family):
    form, opener = find_format(family.reasoning), find_call_format(family.calls).opener
    vocabulary = build_vocabulary(family.added, family.control)
    false_starts = f"{form.end[:3]} {opener[:4]} "
    requests, scripts, wanted = [], [], []
    for constraint, ending, answer in replies_to_write(family):
        for shift in range(WINDOW + 1):
            thought = false_starts + "x" * shift
            text = (form.start if family.on is UNDECIDED else "") + thought + ending
            # A prompt of one token says which script it is.
            number = len(requests)
            requests.append(
                EngineCoreRequest(
                    str(number), [number], 400, SamplingParams(temperature=0), constraint, family.on
                )
            )
            scripts.append([*vocabulary.encode(text), *vocabulary.end_of_turn[:1] * 20])
            wanted.append((thought, answer, "stop"))

    def script(context):
        return scripts[context[0]][min(len(context), len(scripts[context[0]])) - 1]

    compiler = Compiler(vocabulary, GrammarSettings())
    speculative = SpeculativeConfig("draft_model", "scripted", None, WINDOW, adaptive=False)
    core = scripted_core(
        vocabulary,
        script,
        script,
        compiler=compiler,
        reasoning=form,
        speculative=speculative,
        max_num_seqs=16,
    )
    try:
        replies = generate(core, requests)
    finally:
        compiler.close()
    assert [(reply.reasoning, reply.answer, reply.finish) for reply in replies] == wanted
    assert all(Origin.DRAFTED in {token.origin for token in reply.tokens} for reply in replies)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "seed_oss",
            "<seed:tool_call>\n<function=note>\n<parameter=text>a\nb</parameter>\n"
            "<parameter=count>2</parameter>\n</function>\n</seed:tool_call>",
        ),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="note">\n<parameter name="text">a\nb</parameter>\n'
            '<parameter name="count">2</parameter>\n</invoke>\n</minimax:tool_call>',
        ),
    ],
)
def test_a_format_whose_template_is_not_installed_is_written_as_that_template_does(name, text):
    form, calls = find_call_format(name), [("note", {"text": "a\nb", "count": 2})]
    assert detect_call_format(text) is form and write_calls(form, calls) == text
    assert parse(use_of(form), [text.encode()]) == (b"", calls, None)
