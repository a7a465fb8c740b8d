import asyncio
import json

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from thinkgate.server.metrics import Metrics
from thinkgate.server.replicas.affinity import RoutingKey
from thinkgate.server.replicas.relay import Front, run_app
from thinkgate.server.settings import Limits


async def echo(request):
    return JSONResponse({"size": len(await request.body()), "tag": request.headers.get("x-tag")}, 201)


async def count(request):
    return StreamingResponse((f"data: {n}\n\n" for n in range(50)), media_type="text/event-stream")


APP = Starlette(routes=[Route("/echo", echo, methods=["POST"]), Route("/count", count)])
STREAM_START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [(b"content-type", b"text/event-stream")],
}


def front(forward, scrape=None):
    return TestClient(Front(forward, scrape, Limits(max_body_bytes=200_000)))


def test_a_request_and_its_reply_cross_unchanged_and_the_router_gets_its_key():
    routed = []

    def forward(routing_key, scope, body):
        routed.append(routing_key)
        return run_app(APP, scope, body)

    request = {"prompt": "long " * 20_000}
    body = json.dumps(request)
    with front(forward) as client:
        reply = client.post("/echo", content=body, headers={"x-tag": "7"})
        assert (reply.status_code, reply.json()) == (201, {"size": len(body), "tag": "7"})
        assert client.post("/echo", content="[" * 100_000).status_code == 201
        assert client.get("/count").text == "".join(f"data: {n}\n\n" for n in range(50))
        assert client.post("/echo", content=b" " * 200_001).status_code == 413
    assert routed == [RoutingKey.of(request), RoutingKey(), RoutingKey()]


def dying_after(*messages):
    async def forward(routing_key, scope, body):
        yield list(messages)
        raise ConnectionResetError

    return forward


def test_a_replica_that_dies_before_its_first_bytes_gives_a_503():
    reply = front(dying_after(STREAM_START)).post("/v1/chat/completions", json={})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "unavailable")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_replica_that_dies_in_a_stream_ends_it_with_an_error(path):
    first = {"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True}
    text = front(dying_after(STREAM_START, first)).post(path, json={}).text
    last = json.loads(text.rpartition("data: ")[2])
    assert text.startswith("data: {}\n\n") and "replica" in last["error"]["message"]
    assert (last.get("type") == "error") == ("chat" not in path)


def test_a_client_that_leaves_cancels_the_request_in_the_replica():
    async def scenario():
        working, cancelled = asyncio.Event(), asyncio.Event()
        unread = [{"type": "http.request", "body": b"{}"}]

        async def endless(scope, receive, send):
            working.set()
            try:
                await asyncio.Future()
            finally:
                cancelled.set()

        async def receive():
            return unread.pop() if unread else await working.wait() and {"type": "http.disconnect"}

        app = Front(lambda routing_key, scope, body: run_app(endless, scope, body), None, Limits())
        await app({"type": "http", "method": "POST", "path": "/", "headers": []}, receive, None)
        return await asyncio.wait_for(cancelled.wait(), 10)

    assert asyncio.run(scenario())


def test_metrics_hold_every_replica_under_its_own_label():
    async def scrape():
        texts = {}
        for name, tokens in (("a", 3), ("b", 4)):
            metrics = Metrics("m")
            metrics.prompt_tokens.inc(tokens)
            texts[name] = generate_latest(metrics.registry).decode()
        return texts

    families = text_string_to_metric_families(front(None, scrape).get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == "thinkgate:prompt_tokens_total"]
    assert {sample.labels["replica"]: sample.value for sample in samples} == {"a": 3, "b": 4}
