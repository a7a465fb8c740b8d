"""Limits and access, on a canned engine."""

import contextlib
import json
import logging
import socket

import pytest

from tests.support.canned import Canned
from tests.support.serving import chat, eventually, metric, serve_in_thread

PATH = "/v1/chat/completions"
ENDLESS = chat(ignore_eos=True, stream=True)
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def client(folder):
    flags = f"""--api-key sesame --allowed-origins {ORIGIN} --max-body-bytes 1K --max-num-seqs 1
        --max-queued-requests 1 --max-model-len 100M --reasoning-field both --client-timeout 2"""
    with serve_in_thread(folder, Canned(), *flags.split()) as client:
        client.headers["authorization"] = "Bearer sesame"
        yield client


def gauge(client, name):
    return metric(client.get("/metrics").text, name)


@contextlib.contextmanager
def raw_request(client, body, length=None):
    """A client that sends `body` and then reads only when told to."""
    data = json.dumps(body).encode()
    head = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\nContent-Length: {length or len(data)}"
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        yield connection


def test_the_key_guards_all_but_health_and_the_page(client):
    for key in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame".encode("latin-1")):
        headers = {"authorization": key}
        for path in ("/v1/models", "/metrics", "/nowhere", "/health/", "/v1/responses"):
            response = client.get(path, headers=headers)
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        for path in ("/", "/health", "/health/live", "/health/ready"):
            assert client.get(path, headers=headers).status_code == 200


def test_only_listed_origins_pass_a_preflight_which_needs_no_key(client):
    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        return client.options(PATH, headers=headers).headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)


def test_cors_is_off_by_default(reciting):
    assert "access-control-allow-origin" not in reciting.get("/v1/models", headers={"origin": ORIGIN}).headers


def test_a_wrong_path_or_method_is_an_error_object(client):
    for path, status in (("/v1/embeddings", 404), (PATH, 405)):
        response = client.get(path)
        assert response.status_code == status
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(client):
    with raw_request(client, {}, length=10**9) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert client.post(PATH, content=iter([b" " * 600] * 2)).status_code == 413


def test_an_upload_that_stalls_is_a_408(client):
    with raw_request(client, {}, length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_its_client_leaves(client, stream):
    with raw_request(client, ENDLESS | {"n": 2, "stream": stream}):
        eventually(lambda: gauge(client, "num_requests_running") == 2)
        response = client.post(PATH, json=chat())
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    eventually(lambda: gauge(client, "num_requests_running") == 0)
    reply = client.post(PATH, json=chat()).json()["choices"][0]["message"]
    assert reply["content"] == "Hello there." and {"reasoning", "reasoning_content"} <= set(reply)
    assert client.post(PATH, json=chat(n=3)).status_code == 400


@contextlib.contextmanager
def unread_stream(folder, *flags):
    with (
        serve_in_thread(folder, Canned(tokens_a_step=200), "--max-model-len=100M", *flags) as client,
        raw_request(client, ENDLESS | {"return_token_details": True}) as connection,
    ):
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
        yield client, connection


def test_a_client_that_stops_reading_loses_its_sequence_and_is_told(folder):
    with unread_stream(folder, "--max-stream-backlog=20k") as (client, connection):
        eventually(lambda: gauge(client, "num_requests_running") == 0)
        tail = b""
        while b"[DONE]" not in tail:
            tail = tail[-1000:] + connection.recv(1 << 20)
        assert b'"code":"slow_reader"' in tail


def test_a_client_that_never_reads_again_frees_its_capacity(folder):
    flags = ("--client-timeout=1", "--max-num-seqs=1", "--max-queued-requests=0", "--max-stream-backlog=100M")
    with unread_stream(folder, *flags) as (client, _):
        assert client.post(PATH, json=chat()).status_code == 429
        eventually(lambda: client.post(PATH, json=chat()).status_code == 200)


def test_a_request_has_one_log_line_with_its_id_and_none_of_its_text(client, caplog):
    with caplog.at_level(logging.INFO, "thinkgate.server"):
        response = client.post(PATH, json=chat("A secret."), headers={"x-request-id": "trace-7"})
        client.post(PATH, json=chat(temperature="A secret."), headers={"x-request-id": "a b=c"})
        client.get("/a%0Aforged")
        eventually(lambda: "forged" in caplog.text)
    lines = [record.getMessage() for record in caplog.records if record.name == "thinkgate.server.requests"][
        -3:
    ]
    assert response.headers["x-request-id"] == "trace-7"
    assert lines[0].startswith(f"id=trace-7 POST {PATH} 200") and "finish=stop" in lines[0]
    assert lines[1].startswith("id=req-") and "error=invalid_value" in lines[1]
    assert "secret" not in caplog.text and "\n" not in lines[2]
