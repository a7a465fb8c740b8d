"""Every limit that the docs state for a request, tried at the limit and just past it.

A schema's own limits are tried with the grammar package.
"""

import json
import socket
from contextlib import ExitStack

import httpx
import pytest

from tests.support.canned import Canned
from tests.support.serving import chat, eventually, metric, serve_in_process, write_model
from tests.support.sockets import connect, last_response

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT, TIMEOUT = 4096, 4
BRIEF = '{"prompt":"a","max_tokens":1,"x":%s}'


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    flags = (
        f"--max-model-len={CONTEXT}",
        f"--client-timeout={TIMEOUT}",
        "--max-num-seqs=8",
        "--max-queued-requests=24",
    )
    with (
        serve_in_process(
            write_model(tmp_path_factory.mktemp("model")), Canned(step_seconds=0.02), *flags
        ) as (_, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        yield client


def field(name, value=lambda size: size, **others):
    return lambda size: (CHAT, json.dumps(chat(max_tokens=1, **others) | {name: value(size)}))


def unknown_key(text):
    return lambda size: (COMPLETIONS, BRIEF % text(size))


def completion(body):
    return lambda size: (COMPLETIONS, json.dumps({"prompt": "a", "max_tokens": 1} | body(size)))


def tool_named(size):
    return [{"type": "function", "function": {"name": "f" * size}}]


# The request for a size, the last size that is served, the first that is not, and the refusal's status and cause.
LIMITS = {
    "body bytes": (
        unknown_key(lambda n: "0".ljust(n - len(BRIEF % ""))),
        1 << 24,
        (1 << 24) + 1,
        413,
        "--max-body-bytes",
    ),
    "JSON depth": (unknown_key(lambda n: "[" * (n - 1) + "]" * (n - 1)), 256, 257, 400, "--max-json-depth"),
    "JSON values": (
        unknown_key(lambda n: "[" + "null," * (n - 5) + "0]"),
        1 << 20,
        (1 << 20) + 1,
        413,
        "--max-json-values",
    ),
    "prompt": (completion(lambda n: {"prompt": [5] * n}), CONTEXT - 1, CONTEXT, 400, "context length"),
    "prompt and reply": (
        completion(lambda n: {"prompt": [5] * 96, "max_tokens": n - 96}),
        CONTEXT,
        CONTEXT + 1,
        400,
        "context length",
    ),
    "n": (field("n"), 16, 17, 400, "--max-n"),
    "top_logprobs": (field("top_logprobs", logprobs=True), 20, 21, 400, "--max-logprobs"),
    "logprobs": (completion(lambda n: {"logprobs": n}), 20, 21, 400, "--max-logprobs"),
    "stop strings": (field("stop", lambda n: [f"s{i}" for i in range(n)]), 64, 65, 400, "stop"),
    "a stop string": (field("stop", lambda n: "s" * n), 1024, 1025, 400, "stop"),
    "stop tokens": (field("stop_token_ids", lambda n: [5] * n), 1024, 1025, 400, "stop_token_ids"),
    "cache_salt": (field("cache_salt", lambda n: "s" * n), 1024, 1025, 400, "cache_salt"),
    "a tool's name": (field("tools", tool_named), 256, 257, 400, "name"),
    "highest bias": (field("logit_bias", lambda n: {"5": n}), 100, 100.01, 400, "logit_bias"),
    "lowest bias": (field("logit_bias", lambda n: {"5": n}), -100, -100.01, 400, "logit_bias"),
}
RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
for name, (lowest, highest) in RANGES.items():
    LIMITS[f"lowest {name}"] = (field(name), lowest, lowest - 0.001, 400, name)
    LIMITS[f"highest {name}"] = (field(name), highest, highest + 0.001, 400, name)
LIMITS["lowest top_k"] = (field("top_k"), -1, -2, 400, "top_k")


@pytest.mark.parametrize(("request_of", "within", "beyond", "status", "cause"), LIMITS.values(), ids=LIMITS)
def test_a_request_is_served_at_a_limit_and_refused_past_it(
    client, request_of, within, beyond, status, cause
):
    served, refused = (client.post(path, content=body) for path, body in map(request_of, (within, beyond)))
    assert served.status_code == 200, served.text
    assert refused.status_code == status and cause in refused.json()["error"]["message"]


def test_headers_are_served_at_their_limit_and_refused_past_it(client):
    head = b"GET /health HTTP/1.1\r\nConnection: close\r\nX: %s\r\n\r\n"
    for size, expected in ((1 << 16, (200, None)), ((1 << 16) + 1, (431, "headers_too_large"))):
        with connect(client.base_url, head % (b"x" * (size - len(head % b"")))) as connection:
            assert last_response(connection) == expected


def test_the_queue_takes_sequences_up_to_its_limit_and_refuses_the_next(client):
    def hold(choices):
        body = chat(n=choices, ignore_eos=True, stream=True)
        return stack.enter_context(client.stream("POST", CHAT, json=body)).status_code

    with ExitStack() as stack:
        assert [hold(16), hold(15), hold(1), hold(1)] == [200, 200, 200, 429]
    eventually(lambda: not metric(client.get("/metrics").text, "num_requests_running"))


def test_a_connection_that_never_finishes_its_headers_is_closed_and_a_longer_stream_is_not(client):
    health, url = b"GET /health HTTP/1.1\r\n\r\n", client.base_url
    with (
        client.stream(
            "POST", CHAT, json=chat(ignore_eos=True, stream=True, max_tokens=55 * TIMEOUT)
        ) as stream,
        connect(url, b"") as silent,
        connect(url, b"GET /health HTTP/1.1\r\nHost: ") as unfinished,
        connect(url, health) as second,
        connect(url, health) as blank,
    ):
        for connection, more in ((second, b"GET /hea"), (blank, b"\r\n")):
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
            connection.sendall(more)
        assert last_response(unfinished) == last_response(second) == (408, "upload_timeout")
        assert (last_response(silent), last_response(blank)) == (None, (200, None))
        assert b'"finish_reason":"length"' in stream.read()
