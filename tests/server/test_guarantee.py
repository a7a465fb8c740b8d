"""The guarantee, end to end: whatever is shown as complete is valid, and a stream equals the whole reply.

The scripted model recites answers and calls that are often invalid, so the masks and final validation have to step
in. Replies are judged by stock jsonschema.
"""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from tests.support.random_schemas import random_schema, random_value
from tests.support.scripted import Recital
from tests.support.serving import events, serve_in_thread, write_model
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import oracle, strict_parse
from thinkgate.grammar.tools import find_call_format
from thinkgate.server.inputs.tool_prompt import write_calls

VOCABULARY = build_vocabulary()
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


class Members(dict):
    """An object that is written with its keys as they are listed, repeats included."""

    def __init__(self, pairs):
        super().__init__(pairs)
        self.pairs = pairs

    def items(self):
        return self.pairs


def random_place(rng):
    """A schema, and a value that the model would like to write for it."""
    kind = rng.randrange(5)
    if kind == 0:
        unmasked = rng.choice([{"uniqueItems": True}, {"contains": {"const": 1}}])
        return {"type": "array", "items": DIGIT, **unmasked}, rng.choices([1, 2, 3], k=3)
    if kind == 1:
        keys = {"patternProperties": {"^[ab]{2}$": DIGIT}, "additionalProperties": False}
        pairs = [(key, 1) for key in rng.choices(["aa", "ab", "ba"], k=rng.randint(2, 5))]
        return {"type": "object", "minProperties": rng.randrange(4), **keys}, Members(pairs)
    while "$ref" in json.dumps(schema := random_schema(rng)):
        pass
    values = [random_value(rng) for _ in range(10)]
    return schema, next(filter(oracle(schema).is_valid, values[: rng.choice([1, 10])]), values[0])


def record(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


class Case:
    def __init__(self, seed, form):
        rng = random.Random(seed)
        self.seed, self.cue, self.route = seed, f"[case {seed}]", rng.choice([Chat, Responses, Messages])
        places = {name: random_place(rng) for name in "fg"[: rng.choice([0, 1, 1, 2, 2])]}
        self.tools = {name: record(schema) for name, (schema, _) in places.items()}
        self.must_call = bool(places) and rng.random() < 0.5
        schema, value = random_place(rng)
        self.schema = record(schema) if not places or (not self.must_call and rng.random() < 0.3) else None
        if self.schema and (not places or rng.random() < 0.5):
            self.reply = json.dumps({"x": value}, ensure_ascii=False)
        else:
            calls = [
                (name, {"x": places[name][1]}) for name in rng.choices(list(places), k=rng.randint(1, 3))
            ]
            preamble = "" if self.must_call or self.schema else rng.choice(["", "One, two. "])
            self.reply = preamble + write_calls(form, calls)
        self.thinks, self.streams_calls = rng.random() < 0.4, rng.random() < 0.3
        # With thinking off, the prompt holds the two markers.
        self.reply = f"<think>{'Hm.' * self.thinks}</think>{self.reply}"
        length = len(VOCABULARY.encode(self.reply)) - 2 * (not self.thinks)
        self.limit = rng.choice([length + 60, length, rng.randint(length // 2, length)])
        self.stops = rng.choice([[], [], ["two"], ["}", '"']])

    def __repr__(self):
        return repr(vars(self))

    def ask(self, client, stream):
        body = {"model": "acme/tiny", "temperature": 0, "seed": 1, "stream": stream, **self.route.body(self)}
        response = client.post(self.route.path, json=body | {"tool_stream": self.streams_calls})
        if response.status_code in (400, 422):
            return Seen(finish={400: "refused", 422: "failed"}[response.status_code])
        if not stream:
            return self.route.whole(response.raise_for_status().json())
        seen = Seen()
        for event in events(response):
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                seen.finish = "failed"
            else:
                self.route.follow(seen, event)
        return seen


@dataclass
class Seen:
    text: str = ""
    calls: list = field(default_factory=list)
    """Each a name and the text of its arguments."""
    finish: str | None = None
    """One of stop, cut, failed and refused."""

    def whole_calls(self):
        """Those that a client could take for complete, with their parsed arguments."""
        found = []
        for name, arguments in self.calls:
            with contextlib.suppress(json.JSONDecodeError):
                found.append((name, strict_parse(arguments.encode())))
        return found


class Chat:
    path = "/v1/chat/completions"

    def body(case):
        tools = [{"name": name, "parameters": schema, "strict": True} for name, schema in case.tools.items()]
        body = {
            "messages": [{"role": "user", "content": case.cue}],
            "max_tokens": case.limit,
            "stop": case.stops,
        }
        body |= {"chat_template_kwargs": {"enable_thinking": case.thinks}}
        if tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in tools]
            body["tool_choice"] = "required" if case.must_call else "auto"
        if case.schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": case.schema},
            }
        return body

    def whole(reply):
        (choice,), seen = reply["choices"], Seen()
        Chat.follow(seen, {"choices": [choice | {"delta": choice["message"]}]})
        return seen

    def follow(seen, event):
        for choice in event["choices"]:
            seen.text += choice["delta"].get("content") or ""
            for call in choice["delta"].get("tool_calls") or ():
                seen.calls += [[call["function"]["name"], ""]] if call.get("id") else []
                seen.calls[-1][1] += call["function"].get("arguments") or ""
            if choice["finish_reason"]:
                seen.finish = "cut" if choice["finish_reason"] == "length" else "stop"


class Responses:
    path = "/v1/responses"

    def body(case):
        body = {"input": case.cue, "max_output_tokens": case.limit, "stop": case.stops}
        body["reasoning"] = {"effort": "high" if case.thinks else "none"}
        body["tools"] = [
            {"type": "function", "name": name, "parameters": schema, "strict": True}
            for name, schema in case.tools.items()
        ]
        body["tool_choice"] = "required" if case.must_call else "auto"
        if case.schema:
            body["text"] = {"format": {"type": "json_schema", "name": "a", "schema": case.schema}}
        return body

    def whole(reply):
        items = reply["output"]
        text = "".join(
            part["text"] for item in items if item["type"] == "message" for part in item["content"]
        )
        calls = [[item["name"], item["arguments"]] for item in items if item["type"] == "function_call"]
        return Seen(text, calls, "stop" if reply["status"] == "completed" else "cut")

    def follow(seen, event):
        match event:
            case {"type": "response.output_text.delta", "delta": text}:
                seen.text += text
            case {"type": "response.output_item.added", "item": {"type": "function_call", "name": name}}:
                seen.calls.append([name, ""])
            case {"type": "response.function_call_arguments.delta", "delta": text}:
                seen.calls[-1][1] += text
            case {"type": "response.completed" | "response.incomplete", "response": reply}:
                seen.finish = Responses.whole(reply).finish


class Messages:
    path = "/v1/messages"

    def body(case):
        body = {"messages": [{"role": "user", "content": case.cue}], "max_tokens": case.limit}
        body |= {
            "stop_sequences": case.stops,
            "thinking": {"type": "adaptive" if case.thinks else "disabled"},
        }
        if case.tools:
            body["tools"] = [
                {"name": name, "input_schema": schema, "strict": True} for name, schema in case.tools.items()
            ]
            body["tool_choice"] = {"type": "any" if case.must_call else "auto"}
        if case.schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": case.schema}}
        return body

    def whole(reply):
        blocks = reply["content"]
        calls = [
            [block["name"], json.dumps(block["input"])] for block in blocks if block["type"] == "tool_use"
        ]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        return Seen(text, calls, "cut" if reply["stop_reason"] == "max_tokens" else "stop")

    def follow(seen, event):
        match event:
            case {"delta": {"type": "text_delta", "text": text}}:
                seen.text += text
            case {"content_block": {"type": "tool_use", "name": name}}:
                seen.calls.append([name, ""])
            case {"delta": {"type": "input_json_delta", "partial_json": text}}:
                seen.calls[-1][1] += text
            case {"delta": {"stop_reason": reason}}:
                seen.finish = "cut" if reason == "max_tokens" else "stop"


def check(case, whole, streamed):
    for seen in (whole, streamed):
        for name, arguments in seen.whole_calls():
            assert oracle(case.tools[name]).is_valid(arguments), "an invalid call was shown"
        if seen.finish == "stop":
            assert len(seen.whole_calls()) == len(seen.calls) >= case.must_call
            assert (
                seen.calls
                or not case.schema
                or oracle(case.schema).is_valid(strict_parse(seen.text.encode()))
            )
    assert whole.finish == streamed.finish
    if whole.finish != "failed":
        # Only a stream may show the call that was cut.
        complete, shown = whole.whole_calls(), streamed.whole_calls()
        assert (whole.text, complete) == (streamed.text, shown[: len(complete)])
        assert len(shown) <= len(complete) + (whole.finish == "cut")


@pytest.mark.parametrize(
    ("call_format", "seeds"),
    [("hermes", range(60)), pytest.param("qwen3_xml", range(60, 200), marks=pytest.mark.slow)],
)
def test_what_is_shown_as_complete_is_valid_and_a_stream_equals_the_whole_reply(tmp_path, call_format, seeds):
    cases = [Case(seed, find_call_format(call_format)) for seed in seeds]
    build = Recital(tuple((case.cue, case.reply) for case in cases))
    flags = "--reasoning-parser", "qwen3", "--tool-call-parser", call_format, "--max-redraws", "1"
    flags += "--max-model-len", "2048"
    with (
        serve_in_thread(write_model(tmp_path), build, *flags) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        replies = list(threads.map(lambda case: (case.ask(client, False), case.ask(client, True)), cases))
    failures = []
    for case, (whole, streamed) in zip(cases, replies, strict=True):
        try:
            check(case, whole, streamed)
        except (AssertionError, ValueError) as error:
            failures.append(f"{str(error).splitlines()[0]}\n{case}\n{whole}\n{streamed}")
    assert not failures, "\n\n".join(failures)
    finishes = [whole.finish for whole, _ in replies]
    assert min(finishes.count("stop"), finishes.count("cut")) > len(cases) / 8, finishes
