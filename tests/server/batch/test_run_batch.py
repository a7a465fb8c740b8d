import argparse
import json
from contextlib import closing
from functools import partial

import pytest

from tests.support.canned import Canned
from tests.support.serving import chat, write_model
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.engine.config import StartupError
from thinkgate.server.batch import command
from thinkgate.server.batch.origin import Origin
from thinkgate.server.batch.requests import read_requests
from thinkgate.server.batch.results import Results
from thinkgate.server.jsonl import Journal


def line(custom_id, body=None, url="/v1/chat/completions"):
    row = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or chat("Zoë\u2028")}
    return json.dumps(row, ensure_ascii=False).encode()


@pytest.fixture
def run(folder, tmp_path):
    def run(lines, *flags, output="out.jsonl", source="in.jsonl", model=folder):
        (tmp_path / source).write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
        parser = argparse.ArgumentParser()
        command.add_parser(parser.add_subparsers())
        files = ("-i", str(tmp_path / source), "-o", str(tmp_path / output))
        args = parser.parse_args(["run-batch", "--model", str(model), *files, *flags])
        assert command.run(args, partial(AsyncEngine, build=Canned())) == 0
        return [json.loads(text) for text in (tmp_path / output).read_text().splitlines()]

    return run


def test_a_bad_line_fails_alone_and_a_second_run_does_only_what_is_missing(run, tmp_path, capsys):
    good = [line(f"q{n}", chat(n=1 + n % 2, stream=True)) for n in range(6)]
    good += [line(7, {"prompt": "Hi"}, "completions"), line("r", {"input": "Hi"}, "/v1/responses")]
    bad = [
        b"{oops",
        b"[1]",
        line("q0"),
        line("e", url="/v1/embeddings"),
        line("x").replace(b"\xc3\xab", b"\xeb"),
    ]
    first = run(
        [b"", *bad[:2], *good, b"  ", *bad[2:], line("hot", chat(temperature=-1))],
        "--max-num-seqs=2",
        "--max-queued-requests=1",
    )
    assert [row["error"]["line"] for row in first if row["error"]] == [2, 3, 13, 14, 15, 16]
    assert [row["custom_id"] for row in first[2:10]] == ["q0", "q1", "q2", "q3", "q4", "q5", 7, "r"]
    assert first[2]["response"]["body"]["choices"][0]["message"]["content"] == "Hello there."
    assert "custom_id of line 4" in first[10]["error"]["message"] and "UTF-8" in first[12]["error"]["message"]
    assert (first[13]["response"]["status_code"], first[13]["error"]["code"]) == (400, "invalid_value")
    assert "8 of 14 requests succeeded" in capsys.readouterr().err

    output = tmp_path / "out.jsonl"
    *whole, torn = output.read_bytes().splitlines(keepends=True)[:6]
    output.write_bytes(b"".join(whole) + torn[:50])
    second = run([line("hot"), *good])
    assert [row["custom_id"] for row in second] == ["hot", *(row["custom_id"] for row in first[2:10])]
    assert [row in first for row in second] == [False] + [True] * 3 + [False] * 5
    assert not any(row["error"] for row in second) and run([line("hot"), *good]) == second


def stored(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def test_an_edited_line_is_run_again_and_its_old_reply_is_set_aside(run, tmp_path):
    first = run([line("a"), line("b")])
    second = run(
        [line("a"), line("b", chat("Edited."))], "--max-num-seqs=3", "--draft=none", "--max-model-len=999"
    )
    assert second[0] == first[0] and second[1]["id"] != first[1]["id"] and not second[1]["error"]
    third = run([line(name, chat("All edited.")) for name in "ab"])
    assert stored(tmp_path / "out.jsonl.replaced") == [first[1], *second] and len(third) == 2


def test_a_cut_reply_is_a_failure_on_every_route_and_keeps_its_text(run, capsys):
    routes = {
        "chat/completions": chat(max_tokens=2),
        "completions": {"prompt": "Hi", "max_tokens": 2},
        "responses": {"input": "Hi", "max_output_tokens": 2},
        "messages": chat(max_tokens=2),
    }
    rows = run([line(url, body, url) for url, body in routes.items()])
    assert [(row["error"]["code"], row["response"]["status_code"]) for row in rows] == [
        ("reply_cut", 200)
    ] * 4
    assert "0 of 4 requests succeeded" in capsys.readouterr().err


def test_results_of_other_flags_another_model_or_another_job_are_left_alone(run, tmp_path):
    model, output = write_model(tmp_path / "model"), tmp_path / "out.jsonl"
    lines = [line("a"), line("hot", chat(temperature=-1))]
    good, failed = run(lines, "--seed=1", model=model)

    def refused(cause, lines, *flags, **options):
        before = output.read_bytes()
        with pytest.raises(StartupError, match=cause):
            run(lines, *flags, model=model, **options)
        assert output.read_bytes() == before

    refused("made with --seed 1, and not null", lines)
    for flag in ("-q=int4", "--no-show-schema", "--chat-template={{1}}", "--thinking-token-budget=0"):
        refused("made with --", lines, "--seed=1", flag)
    refused(r"\('a'\) of another job", lines[1:], "--seed=1")
    write_model(model, generation={"top_k": 3})
    refused("another version of the model", lines, "--seed=1")

    output.write_text(json.dumps(failed) + "\n")
    refused("of another job", [line("other")])
    refused("of another job", [line("hot")], source="other.jsonl")
    for foreign in (
        failed | {"error": {"code": "expired"}},
        failed | {"error": None},
        good | {"id": "vllm-1"},
    ):
        output.write_text(json.dumps(foreign) + "\n")
        refused("which this run did not write", lines)


def test_a_kill_at_any_byte_loses_no_whole_result_and_repeats_none(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\n".join(map(line, "ab")))
    requests = read_requests(source, "model")

    def resume():
        with closing(Journal(output, "id")) as journal:
            results = Results(journal, requests, Origin("input", "model", {}))
            for request in results.todo:
                results.add(request, 200, "req", {})
            return len(results.todo)

    assert resume() == 2
    whole = output.read_bytes()
    for size in range(len(whole)):
        output.write_bytes(whole[:size])
        assert resume() == 2 - whole[: size + 1].count(b"\n") and output.read_bytes() == whole


def test_an_engine_that_is_given_up_stops_the_run_and_fails_no_request(run, tmp_path):
    with pytest.raises(StartupError, match="run the same command again"):
        run([line("a", chat("[crash]"))], "--max-restarts=0")
    assert (tmp_path / "out.jsonl").read_text() == ""


@pytest.mark.parametrize("content", [b"my notes", b"a,b\n", b'{"id": "batch_req_1", "custom_id": "a"}\n{"id'])
def test_an_output_file_with_other_content_is_left_alone(run, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(StartupError, match="name another"):
        run([line("a")])
    assert (tmp_path / "out.jsonl").read_bytes() == content


def test_files_that_cannot_work_are_refused_in_one_sentence(run, tmp_path):
    with closing(Journal(tmp_path / "busy.jsonl", "id")):
        for lines, output, cause in (
            ([line("a")], "busy.jsonl", "Another run is writing"),
            ([line("a")], "in.jsonl", "would overwrite the input"),
            ([line("a")], "absent/out.jsonl", "No such file"),
            ([b""], "out.jsonl", "holds no request"),
            ([b"[", b"]"], "out.jsonl", "Line 1 is not JSON"),
        ):
            with pytest.raises(StartupError, match=cause):
                run(lines, output=output)
