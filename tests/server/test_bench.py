import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.canned import Canned
from tests.support.serving import serve_in_thread, write_model
from thinkgate.server import bench
from thinkgate.server.bench.results import Level, Sample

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
    """Sends no usage, ends its lines with CRLF, and answers as the prompt's last word says."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        for event in STREAMS[body["messages"][0]["content"].split()[-1]]:
            self.wfile.write(f": ping\r\ndata:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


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
        (["URL"], "Cannot list the models"),
    ],
)
def test_bad_input_is_one_clear_sentence(other, tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.json").write_text('{"type": 7}')
    assert run(*(other if word == "URL" else word for word in words)) == 2
    assert cause in capsys.readouterr().err
