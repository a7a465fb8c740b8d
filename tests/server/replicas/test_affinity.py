import random
from collections import Counter

from thinkgate.server.replicas.affinity import Affinity, RoutingKey

IDLE = dict.fromkeys("abcd", 0)


def text(seed, size=3000):
    return random.Random(seed).randbytes(size // 2).hex()


def routing_key(*turns, **fields):
    return RoutingKey.of({"messages": [{"role": "user", "content": turn} for turn in turns], **fields})


def route(affinity, request, loads=IDLE):
    replica = affinity.rank(request, loads)[0]
    affinity.record(request, replica)
    return replica


def test_a_conversation_stays_on_its_replica():
    affinity = Affinity()
    affinity.record(routing_key(text(0)), "c")
    assert {route(affinity, routing_key(text(0), *map(text, range(n)))) for n in range(6)} == {"c"}


def test_the_longest_shared_prefix_wins_over_a_common_system_prompt_and_a_schema():
    affinity, schema = Affinity(), {"response_format": {"type": "json_object"}}
    affinity.record(routing_key(text("system"), text("other"), **schema), "a")
    affinity.record(routing_key(text("system"), text("document"), "Who?"), "b")
    assert affinity.rank(routing_key(text("system"), text("document"), "When?", **schema), IDLE)[:2] == [
        "b",
        "a",
    ]


def test_prompts_that_share_nothing_follow_their_schema():
    affinity = Affinity()
    for number, replica in enumerate(IDLE):
        affinity.record(routing_key("Hi", response_format={"schema": number}), replica)
    assert [route(affinity, routing_key(text(n), response_format={"schema": n})) for n in range(4)] == list(
        IDLE
    )


def test_new_prefixes_are_spread_and_every_front_routes_them_alike():
    requests = [routing_key(text(n)) for n in range(400)]
    one, other = Affinity(), Affinity()
    routed = [route(one, request) for request in requests]
    assert routed == [route(other, request) for request in reversed(requests)][::-1]
    assert min(Counter(routed)[replica] for replica in IDLE) > 60


def test_a_popular_prefix_spills_over_before_its_replica_is_swamped():
    affinity, loads = Affinity(), dict(IDLE)
    for number in range(200):
        loads[route(affinity, routing_key(text(0), str(number)), loads)] += 1
        assert max(loads.values()) <= 1.25 * min(loads.values()) + 5


def test_a_request_with_no_routing_key_goes_to_the_least_busy():
    assert Affinity().rank(RoutingKey(), {"a": 3, "b": 1, "c": 90, "d": 20}) == ["b", "a", "d", "c"]


def test_tenants_with_different_salts_share_no_prefix():
    assert not set(routing_key(text(0), cache_salt="x").prefixes) & set(
        routing_key(text(0), cache_salt="y").prefixes
    )


def test_old_hashes_and_departed_replicas_are_forgotten():
    affinity, request = Affinity(), RoutingKey(schema=b"old")
    loads = {"a": 0, "b": 1}
    affinity.record(request, "a")
    affinity.record(request, "b")
    assert affinity.rank(request, loads)[0] == "a"
    affinity.keep_only({"b"})
    assert affinity.rank(request, loads)[0] == "b"
    affinity.record(request, "a")
    affinity.record(RoutingKey(tuple(str(n).encode() for n in range(20_000))), "a")
    assert affinity.rank(request, loads)[0] == "b"
