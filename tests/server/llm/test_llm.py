"""The Python API and its examples, on the real engine and a model that recites."""

import asyncio
import json
import pickle
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, field_validator

import thinkgate
from tests.support.scripted import Recital
from tests.support.serving import HERO, HERO_FORMAT, REPLIES, ROOT, WEATHER, chat
from thinkgate import LLM, Error
from thinkgate.server.llm.calls import Call

INVOICE = {"number": "A-7", "vendor": "Zoë", "issued": "2026-03-14", "total": 13.5, "currency": "EUR"}
EXAMPLE_REPLIES = (
    ("in_stock", "<think>Done.</think>It costs 24.50 euros."),
    (
        "lamp",
        '<think>Hm.</think><tool_call>\n{"name": "look_up", "arguments": {"product": "lamp"}}\n</tool_call>',
    ),
    ("invoice", f"<think>Hm.</think>{json.dumps(INVOICE, ensure_ascii=False)}"),
)


class Hero(BaseModel):
    name: str
    age: int


ZOE = Hero(name="Zoë 🦊", age=7)


@pytest.fixture(scope="module")
def llm(load, folder):
    options = {"max_model_len": 600, "max_num_seqs": 2, "show_schema": False}
    with load(Recital((*EXAMPLE_REPLIES, *REPLIES)), folder, **options) as llm:
        yield llm


def test_replies_keep_their_order_and_a_failed_one_loses_no_other(llm, capsys, caplog):
    prompts = [
        "Count.",
        None,
        chat("7 degrees")["messages"],
        "x" * 700,
        "\ud83d",
        [{"role": object()}],
        "Count.",
    ]
    replies = llm.chat(iter(prompts * 2))
    codes = [None, "invalid_value", None, "context_length_exceeded", "invalid_json", "invalid_json", None]
    assert [reply.error and reply.error.code for reply in replies] == codes * 2
    assert [reply.reasoning for reply in replies if not reply.error] == ["Say two.", "Done.", "Say two."] * 2
    assert "14/14" in capsys.readouterr().err and "8 of 14 replies failed" in caplog.text
    assert pickle.loads(pickle.dumps(replies))[3].error.code == "context_length_exceeded"
    assert llm.chat([]) == [] and llm.chat(["Count."], progress=False) and not capsys.readouterr().err


def test_parse_gives_the_schemas_type(llm):
    @dataclass
    class Plain:
        name: str
        age: int

    assert llm.parse("A hero.", Hero).parsed == ZOE
    assert llm.parse("A hero.", Plain).parsed == Plain("Zoë 🦊", 7)
    assert llm.parse("A hero.", HERO).parsed == ZOE.model_dump()


def test_a_class_admits_no_key_that_it_would_drop():
    class Node(BaseModel):
        next: "Node | None"
        counts: dict[str, int]

    class Open(BaseModel, extra="allow"):
        node: Node

    schema = Call(Open, None, {}).body("")["response_format"]["json_schema"]["schema"]
    node = schema["$defs"]["Node"]
    assert (schema["additionalProperties"], node["additionalProperties"]) == (True, False)
    assert node["properties"]["counts"]["additionalProperties"] == {"type": "integer"}


def test_an_answer_that_is_cut_or_that_the_class_rejects_is_an_error(llm):
    class Adult(Hero):
        @field_validator("age")
        @classmethod
        def look_up(cls, age):
            return {18: 18}[age]

    (rejected,), (cut,) = llm.parse(["A hero."], Adult), llm.parse(["A hero."], Hero, max_tokens=12)
    assert (rejected.parsed, rejected.error.code, rejected.reasoning) == (None, "invalid_answer", "A fox 🦊.")
    assert (cut.parsed, cut.error.code, cut.finish_reason) == (None, "length", "length")
    with pytest.raises(Error, match="cut before its end"):
        llm.parse("A hero.", Hero, max_tokens=12)


def test_a_seed_gives_the_tokens_that_the_route_gives(llm, reciting):
    def tokens(completion):
        return completion["prompt_token_ids"], completion["choices"][0]["token_ids"]

    fields = {"temperature": 50, "max_tokens": 24, "return_token_ids": True, "show_schema": True}
    messages = [{"role": "system", "content": "Be brief."}, *chat("A hero.")["messages"]]
    body = {"messages": messages, "response_format": HERO_FORMAT, "seed": 5, **fields}
    served = tokens(reciting.post("/v1/chat/completions", json=body).json())
    same, other = (llm.parse(["A hero."], HERO, system="Be brief.", seed=n, **fields)[0] for n in (5, 6))
    assert tokens(same.raw) == served != tokens(other.raw)


def test_calls_come_parsed_and_go_back_as_a_message(llm):
    messages = chat("Oslo?")["messages"]
    reply = llm.parse(messages, Hero, tools=[WEATHER])
    assert [call.arguments for call in reply.tool_calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    messages += [
        reply.message,
        {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "7 degrees"},
    ]
    assert reply.parsed is None and llm.chat(messages, tools=[WEATHER]).content == "It is cold."


def test_every_form_works_under_a_running_event_loop_and_from_threads(llm):
    async def main():
        one, many = await asyncio.gather(llm.aparse("A hero.", Hero), llm.achat(["Count."] * 2))
        assert one.parsed == llm.parse("A hero.", Hero).parsed == ZOE and len(many) == 2
        return [chunk async for chunk in llm.astream("A hero.", Hero)], list(llm.stream("A hero.", Hero))

    with ThreadPoolExecutor(2) as pool:
        for streams in pool.map(lambda _: asyncio.run(main()), range(2)):
            for *pieces, last in streams:
                assert last.reply.parsed == ZOE and not any(piece.reply for piece in pieces)
                assert "".join(piece.reasoning for piece in pieces) == last.reply.reasoning
                assert "".join(piece.content for piece in pieces) == last.reply.content
    with pytest.raises(Error, match="too long"):
        list(llm.stream("x" * 700))


def test_a_mistake_in_the_options_is_raised_before_anything_runs(llm, folder):
    with pytest.raises(TypeError, match="did you mean 'temperature'"):
        llm.chat(["Count."], temprature=0)
    with pytest.raises(Error, match="temperature is not valid"):
        llm.chat(["Count."], temperature=-1)
    with pytest.raises(TypeError, match=r"max_model_length \(did you mean max_model_len"):
        LLM(folder, max_model_length=9)
    with pytest.raises(Error, match="max_num_seqs"):
        LLM(folder, max_num_seqs=0)


def run_example(monkeypatch, llm, name, *words):
    monkeypatch.setattr(thinkgate, "LLM", lambda model: nullcontext(llm), raising=False)
    monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_extraction_example_reports_every_file(llm, monkeypatch, tmp_path, capsys):
    files = {
        "a.TXT": "Zoë\r\n".encode("utf-8-sig"),
        "b.txt": b"\xff",
        "c.md": b"x" * 700,
        "d.txt": b"",
        "e.png": b"",
        "f.pdf": b"",
        ".DS_Store": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SystemExit, match="1"):
        run_example(monkeypatch, llm, "extract_folder.py", tmp_path)
    first, *others = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == {"file": "a.TXT", "invoice": INVOICE, "check": []}
    causes = ("utf-8", "too long", "empty", "reads text alone", "convert it")
    assert all(cause in row["error"] for cause, row in zip(causes, others, strict=True))


def test_the_agent_example_calls_a_tool_and_answers(llm, monkeypatch, capsys):
    run_example(monkeypatch, llm, "agent.py", "What does a lamp cost?")
    out, err = capsys.readouterr()
    assert out == "It costs 24.50 euros.\n" and "look_up({'product': 'lamp'})" in err
