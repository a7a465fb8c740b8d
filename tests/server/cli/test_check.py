import argparse
import json
from contextlib import closing

import pytest

from thinkgate.grammar.constraints import GrammarSettings
from thinkgate.server.api.schema_check import Checker, read_schema
from thinkgate.server.cli import check

TAGS = {"type": "array", "uniqueItems": True, "title": "Étiquettes"}
SCHEMA = {"type": "object", "properties": {"tags": TAGS}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "save", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def checker():
    with closing(Checker(None, GrammarSettings())) as checker:
        yield checker


def locations(findings):
    return [(finding["keyword"], finding["path"]) for finding in findings]


def run(*words):
    parser = argparse.ArgumentParser()
    check.add_parser(parser.add_subparsers())
    args = parser.parse_args(["check", *map(str, words)])
    return args.run(args)


def test_the_report_locates_every_keyword(checker):
    report = checker.report(json.dumps(SCHEMA).encode())
    assert report["served"] and report["compile_ms"] > 0 and not report["refused"]
    assert locations(report["masked"]) == [("type", "#"), ("properties", "#"), ("type", "#/properties/tags")]
    assert locations(report["checked_afterwards"]) == [("uniqueItems", "#/properties/tags")]
    assert locations(report["annotations"]) == [("title", "#/properties/tags")]


def test_a_refused_schema_is_a_report_and_its_text_cannot_drive_a_terminal(checker):
    report = checker.report(json.dumps({"properties": {"\x1b[2J\ud800": {"$ref": "other.json"}}}).encode())
    assert not report["served"] and [finding["keyword"] for finding in report["refused"]] == ["$ref"]
    assert b"\x1b" not in check.describe(report).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        *(SCHEMA, FORMAT, FORMAT["json_schema"], TOOL, json.dumps(SCHEMA)),
        {"model": "m", "messages": [], "response_format": FORMAT},
        {"messages": [], "tools": [TOOL]},
        {"text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
    ],
)
def test_a_schema_is_found_however_it_was_saved(document, encoding):
    text = json.dumps(document, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert json.loads(read_schema(text.encode(encoding))) == SCHEMA


def test_the_report_of_a_tool_lists_how_its_malformed_parts_are_read_unless_it_is_strict(checker):
    tool = {"type": "function", "name": "f", "parameters": {"properties": {"a": {"type": "int"}}}}
    lenient, strict = (checker.report(json.dumps(tool | {"strict": flag}).encode()) for flag in (False, True))
    assert lenient["served"] and locations(lenient["readings"]) == [("type", "#/properties/a")]
    assert '"int" is read as' in check.describe(lenient) and not strict["served"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b'{\n"a": 1,}', "line 2"),
        ('{"title": "é"}'.encode("latin-1"), "save it as UTF-8"),
        (b'{"messages": []}', "no single JSON schema"),
        (None, "No such file"),
    ],
)
def test_an_unreadable_file_gets_one_sentence(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "schema.json").write_bytes(content)
    assert run(tmp_path / "schema.json") == 2 and message in capsys.readouterr().err


def test_the_command_exits_with_one_for_a_refused_schema(tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"enum": []}')
    assert run(tmp_path / "schema.json") == 1 and "`enum` at #" in capsys.readouterr().out
