"""`thinkgate serve` as an operator sees it: signals, restarts and the exit status."""

import signal

import httpx
import psutil

from tests.support.canned import Canned
from tests.support.serving import chat, eventually, metric, serve_in_process, write_model
from tests.support.sockets import connect, last_response

PATH = "/v1/chat/completions"
ENDLESS = chat(ignore_eos=True, stream=True)


def test_sigterm_finishes_what_it_can_by_the_deadline_and_leaves_no_child(tmp_path):
    flags = ("--shutdown-timeout=5", "--max-model-len=1M")
    with (
        serve_in_process(write_model(tmp_path), Canned(step_seconds=0.01), *flags) as (process, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
        client.stream("POST", PATH, json=ENDLESS) as endless,
        client.stream("POST", PATH, json=ENDLESS | {"max_tokens": 100}) as short,
        connect(url, f"POST {PATH} HTTP/1.1\r\nContent-Length: 99\r\n\r\n{{".encode()) as upload,
    ):
        assert client.get("/health").status_code == 200
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        eventually(lambda: client.get("/health").status_code == 503)
        assert client.post(PATH, json=chat()).status_code == 503
        assert client.get("/health/live").status_code == 200
        assert b'"finish_reason":"length"' in short.read()
        assert b'"error":{"message":"The server is shutting down.' in endless.read()
        assert last_response(upload) == (503, "unavailable")
        assert process.wait(60) == 0
    assert children and not any(child.is_running() for child in children)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_dead_engine_fails_open_requests_restarts_and_is_given_up_in_the_end(tmp_path):
    flags = ("--max-restarts=1", "--max-model-len=1M")
    with (
        serve_in_process(write_model(tmp_path), Canned(), *flags) as (process, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        responses = {"input": "Count.", "ignore_eos": True, "stream": True}
        with (
            client.stream("POST", PATH, json=ENDLESS) as one,
            client.stream("POST", "/v1/responses", json=responses) as two,
        ):
            assert client.post(PATH, json=chat("[crash]")).status_code == 503
            assert b'data: {"error":{"message":"The engine died' in one.read()
            assert b'"type":"error"' in two.read()
        eventually(lambda: client.get("/health").status_code == 200)
        assert client.post(PATH, json=chat()).status_code == 200
        assert metric(client.get("/metrics").text, "engine_restarts_total") == 1
        assert client.post(PATH, json=chat("[crash]")).status_code == 503
        assert process.wait(60) == 1
