import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.canned import Canned
from tests.support.serving import serve_in_thread, write_model
from thinkgate.server import bench
from thinkgate.server.bench.questions import read_questions
from thinkgate.server.bench.results import BenchError, Level, Sample
from thinkgate.server.bench.scoring import Accuracy, is_right

HERO = '{"name": "A\u2028B", "age": 7, "role": "mage"}'


def run(*words):
    parser = argparse.ArgumentParser()
    bench.add_parser(parser.add_subparsers())
    args = parser.parse_args(["bench", *map(str, words)])
    return args.run(args)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


STREAMS = {
    "valid": [chunk(role="assistant"), chunk(reasoning_content="Hm."), chunk(content=HERO), chunk("stop")],
    "invalid": [chunk(content='{"name": 1}'), chunk("stop")],
    "cut": [chunk(content=HERO), chunk("length")],
    "failed": [chunk(content="{"), {"error": {"message": "out of luck"}}],
    "dropped": [chunk(content=HERO)],
}


class OtherServer(BaseHTTPRequestHandler):
    """Sends no usage, ends its lines with CRLF, and answers as the prompt's last word says, or with that word."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        self.server.bodies.append(body)
        word = body["messages"][0]["content"].split()[-1]
        for event in self.server.streams.get(word) or [chunk(content=f'{{"answer": {word}}}'), chunk("stop")]:
            self.wfile.write(f": ping\r\ndata:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def other_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as server:
        server.bodies, server.streams = [], dict(STREAMS)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def other(other_server):
    return f"http://127.0.0.1:{other_server.server_port}"


def test_a_sweep_is_tabled_saved_and_compared_in_a_plot(tmp_path, capsys):
    saved, picture = tmp_path / "ours.json", tmp_path / "plot.svg"
    with serve_in_thread(write_model(tmp_path), Canned(HERO), "--api-key", "k") as client:
        options = (client.base_url.join("/v1"), "--concurrency", 1, 3, "--rounds", 2)
        assert run(*options) == 2 and "401" in capsys.readouterr().err
        assert run(*options, "--api-key", "k", "--label", "$ours^", "--output", saved) == 0
    levels = json.loads(saved.read_text())["levels"]
    assert [(v["clients"], v["requests"], v["valid_share"]) for v in levels] == [(1, 2, 1), (3, 6, 1)]
    assert all(level["tokens_per_s"] > 0 and not level["tokens_estimated"] for level in levels)
    assert "6/6" in capsys.readouterr().out
    assert run("--compare", saved, saved, "--plot", picture) == 0
    assert capsys.readouterr().out.count("$ours^") == 4 and "ours" in picture.read_text()


def test_only_a_finished_answer_that_fits_is_valid_and_a_broken_stream_is_an_error(other, capsys):
    prompts = [word for name in STREAMS for word in ("--prompt", name)]
    assert run(other, "--model", "m", *prompts, "--concurrency", 1, "--rounds", 5, "--json") == 1
    output = capsys.readouterr()
    (level,) = json.loads(output.out)["levels"]
    assert (level["valid_share"], level["errors"], level["tokens_estimated"]) == (0.2, 2, True)
    assert "out of luck" in output.err


QUESTIONS = [
    {"question": "Zoë\u2028says 16", "answer": 16},
    {"prompt": "Say 1200.0", "answer": "So it is 1200.\n#### 1,200", "extra_body": {"top_k": 5}},
    {"messages": [{"role": "user", "content": "Say 3"}], "expected": 4},
    {"Question": "valid", "Answer": {"age": 7}, "schema": {"required": ["name"]}},
    {"question": "cut", "answer": 7},
]


def test_questions_as_people_save_them_are_scored_and_plotted(other, other_server, tmp_path, capsys):
    path, saved = tmp_path / "questions.jsonl", tmp_path / "saved.json"
    path.write_bytes(
        "\r\n\r\n".join(json.dumps(q, ensure_ascii=False) for q in QUESTIONS).encode("utf-8-sig")
    )
    assert (
        run(other, "--model", "m", "--questions", path, "--extra-body", '{"top_k": 9}', "--output", saved)
        == 0
    )
    result = json.loads(saved.read_text())
    assert [answer["right"] for answer in result["answers"]] == [True, True, False, True, False]
    accuracy = result["levels"][0]["accuracy"]
    assert accuracy["seconds_per_right"] == pytest.approx(accuracy["seconds_per_answer"] * 5 / 3, abs=1e-3)
    _, first, second, *_ = other_server.bodies
    assert (first["messages"][0]["content"], first["top_k"], second["top_k"]) == ("Zoë\u2028says 16", 9, 5)
    assert first["response_format"]["json_schema"]["schema"]["properties"] == {"answer": {"type": "number"}}
    assert run("--compare", saved, "--plot", tmp_path / "plot.svg") == 0
    assert capsys.readouterr().out.count("3/5  60.0%  23.1% to 88.2%") == 2
    assert "Tokens an answer" in (tmp_path / "plot.svg").read_text()


def write_questions(tmp_path, *rows):
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "q.jsonl"


def test_a_questions_system_context_and_choices_reach_the_model(other, other_server, tmp_path, capsys):
    row = {
        "id": 1,
        "System": "Be brief.",
        "context": ["One.", "Two."],
        "question": "Where?",
        "answer": "Lima",
    }
    path = write_questions(tmp_path, row | {"choices": ["Oslo", "Lima"]})
    prompt = "One.\n\nTwo.\n\nWhere?\n\nA. Oslo\nB. Lima\n\nThink."
    other_server.streams["brief."] = [chunk("stop", content='{"answer": "B"}')]
    assert run(other, "--model", "m", "--questions", path, "--instruction", "Think.") == 0
    body, output = other_server.bodies[-1], capsys.readouterr()
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": prompt},
    ]
    assert body["response_format"]["json_schema"]["schema"]["properties"]["answer"]["enum"] == ["A", "B"]
    assert "1/1  100.0%" in output.out and "not sent to the model: 'id'." in output.err


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([(["x", "y"], "b"), ({"i": "x", "ii": "y"}, "y")], ["B", "ii"]),
        ([({"label": ["1", "2"], "text": ["x", "y"]}, "2")], ["2"]),
        ([(["1", "4"], 1), (["x", "y"], 0)], ["B", "A"]),
        ([(["1", "4"], 1), ([10, 20], 20)], ["A", "B"]),
        ([(["1", "4"], 1)], "A by its text and B by its index"),
        ([(["x", "y"], 2)], "no choice's label, text or index"),
    ],
)
def test_the_right_choice_is_named_in_the_way_that_fits_the_whole_file(tmp_path, rows, labels):
    path = write_questions(
        tmp_path, *({"question": "?", "options": each, "answer": right} for each, right in rows)
    )
    if isinstance(labels, str):
        with pytest.raises(BenchError, match=f"Line 1 .*{labels}"):
            read_questions(path)
    else:
        assert [question.expected for question in read_questions(path)] == labels


def test_objects_are_scored_field_by_field(other, other_server, tmp_path, capsys):
    expected = {"to": {"zip": "02134"}, "paid": None, "items": [{"price": 1.5}, {"price": 2}]}
    given = {"to": {"zip": "2134"}, "paid": None, "items": [{"price": "1.50"}]}
    other_server.streams["read"] = [chunk("stop", content=json.dumps(given))]
    path = write_questions(
        tmp_path, *({"prompt": each, "answer": expected, "schema": {}} for each in ("read", "cut"))
    )
    assert run(other, "--model", "m", "--questions", path, "--output", tmp_path / "out.json") == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    counts = {path: tuple(count.values()) for path, count in saved["levels"][0]["fields"].items()}
    assert counts == {"to.zip": (0, 2), "paid": (1, 2), "items[] (count)": (0, 2), "items[].price": (1, 4)}
    assert saved["answers"][0]["wrong_fields"] == ["to.zip", "items[] (count)", "items[].price"]
    assert run("--compare", tmp_path / "out.json") == 0
    assert capsys.readouterr().out.count("(all fields)   2/10  20.0%") == 2


def test_a_second_run_asks_only_what_failed_was_torn_or_has_changed(other, other_server, tmp_path):
    path, saved, journal = tmp_path / "q.jsonl", tmp_path / "out.json", tmp_path / "out.json.partial"

    def asked(status, *prompts):
        path.write_text("".join(json.dumps({"prompt": prompt, "answer": 1}) + "\n" for prompt in prompts))
        other_server.bodies.clear()
        assert run(other, "--model", "m", "--questions", path, "--output", saved) == status
        return [body["messages"][0]["content"] for body in other_server.bodies[1:]]

    assert len(asked(1, "1", "1", "2", "failed", "3")) == 5
    journal.write_bytes(journal.read_bytes()[:-9])
    other_server.streams["failed"] = [chunk(content='{"answer": 1}'), chunk("stop")]
    assert asked(0, "1", "1", "Say 1", "failed", "3") == ["Say 1", "failed", "3"]
    assert json.loads(saved.read_text())["levels"][0]["accuracy"]["right"] == 4 and not journal.exists()


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ('{"steps": "2 + 2", "answer": 16.0}', "16", 2),
        ('{"answer": "$1,200.50"}', 1200.5, 1200),
        ('{"answer": 10000000001}', 10000000001, 10000000000),
        ('{"answer": true}', True, 1),
        ('{"answer": " New  york."}', "New York", "York"),
        ('{"answer": [1, 2], "unit": "m"}', {"answer": [1, 2]}, [2, 1]),
        ("She has 3 left, so 10-7 is -3.", -3, 3),
        ("So 10-7", 7, -7),
        ("It is \\boxed{1{,}250} after 2 days.", 1250, 2),
        ("**Answer:** 18 eggs in 2 days", 18, 2),
        ("The answer is **Paris**.", "paris", "The answer"),
        ("About 3/4", 0.75, 4),
        ('{"answer": "02134"}', "02134", "2134"),
        ('{"answer": 2134}', "2134", "02134"),
        ("It is in 02134, I think.", "02134", 2134),
        ('{"answer": "9111111111111111"}', "9111111111111111", "9111111111111112"),
        ('{"answer": 1e-10}', "0.0000000001", 5e-10),
        ('{"answer": 0.30000000000000004}', "0.3", 0.3001),
        ('{"answer": "€5"}', 5, "$5"),
        ('{"answer": "ZOE\\u0308"}', "Zo\u00eb", "Zoe"),
        ('{"note": null}', {"note": None}, {"note": "null"}),
    ],
)
def test_an_answer_is_right_by_its_value_and_not_its_form(reply, right, wrong):
    assert is_right(reply, right) and not is_right(reply, wrong)


def test_the_interval_is_wilsons_and_repeated_questions_do_not_narrow_it():
    from scipy.stats import binomtest

    for hits in (0, 81, 100):
        right = [True] * hits + [False] * (100 - hits)
        once, twice = Accuracy.of(right, 500, 162), Accuracy.of(right * 2, 1000, 324, rounds=2)
        expected = binomtest(hits, 100).proportion_ci(method="wilson")
        assert (once.low, once.high) == (twice.low, twice.high) == pytest.approx(tuple(expected), abs=1e-4)
        assert once.seconds_per_right == {0: None, 81: 2, 100: 1.62}[hits]


def test_the_figures_follow_from_the_samples():
    samples = [Sample(0.1, 1.1, 11, valid=True), Sample(0.3, 2.3, 101), Sample(error="lost")]
    level = Level.of(2, samples, seconds=4)
    assert (level.tokens_per_s, level.requests_per_s, level.valid_share) == (28, 0.5, 1 / 3)
    assert (level.ttft_p50_ms, level.ttft_p99_ms, level.tpot_p50_ms, level.tpot_p99_ms) == (100, 300, 20, 100)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give a server's URL"),
        (["no-scheme"], "must start with http"),
        (["URL", "--extra-body", "[1]"], "must be a JSON object"),
        (["URL", "--schema", "bad.json"], "not a JSON schema"),
        (["URL", "--schema", "absent.json"], "absent.json"),
        (["URL", "--output", "absent/out.json"], "a folder that exists"),
        (["URL", "--plot", "plot.doc"], ".png"),
        (["--compare", "bad.json"], "not a result"),
        (["URL", "--questions", "bad.json"], "Line 1 of bad.json has no prompt"),
        (["URL", "--questions", "bad.json", "--output", "bad.json"], "would overwrite"),
        (["URL", "--questions", "bad.json", "--prompt", "a"], "does not go with"),
        (["URL", "--questions", "nan.jsonl"], "Line 2 of nan.jsonl expects nan"),
        (["URL", "--questions", "array.json"], "turn an array into lines"),
        (["URL", "--limit", "3"], "needs --questions"),
        (["URL"], "Cannot list the models"),
    ],
)
def test_bad_input_is_one_clear_sentence(other, tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.json").write_text('{"type": 7}')
    (tmp_path / "nan.jsonl").write_text('\n{"prompt": "a", "answer": NaN}')
    (tmp_path / "array.json").write_text('[\n{"prompt": "a", "answer": 1}\n]')
    assert run(*(other if word == "URL" else word for word in words)) == 2
    assert cause in capsys.readouterr().err
