import asyncio

from prometheus_client import generate_latest

from tests.support.serving import chat, metric
from thinkgate.server.metrics import Metrics, Stopwatch
from thinkgate.server.outputs.events import Delta


def test_the_request_histograms_agree_with_the_usage(reciting):
    before = reciting.get("/metrics").text
    usage = reciting.post("/v1/chat/completions", json=chat(n=3)).json()["usage"]
    after = reciting.get("/metrics").text

    def added(name):
        return tuple(
            metric(after, f"{name}_{part}") - metric(before, f"{name}_{part}") for part in ("count", "sum")
        )

    assert added("request_prompt_tokens") == (1, usage["prompt_tokens"])
    assert added("request_generation_tokens") == (3, usage["completion_tokens"])
    assert added("request_max_num_generation_tokens") == (1, usage["completion_tokens"] / 3)
    prefill, decode = added("request_prefill_time_seconds"), added("request_decode_time_seconds")
    assert (
        prefill[0] == decode[0] == 3 and 0 < prefill[1] + decode[1] < added("e2e_request_latency_seconds")[1]
    )


def test_a_requests_longest_choice_counts_once_even_if_the_first_ends_before_the_next_starts():
    async def scenario():
        for index, length in enumerate((2, 9, 4)):
            Stopwatch(metrics, arrival=1.0).record(Delta(index, [None] * length, finish="stop"), now=2.0)
        await asyncio.sleep(0)

    metrics = Metrics("model")
    asyncio.run(scenario())
    text = generate_latest(metrics.registry).decode()
    assert [metric(text, f"request_max_num_generation_tokens_{part}") for part in ("count", "sum")] == [1, 9]
    assert not metrics.open_requests
