"""Random arrivals and departures through a small cache, with its invariants checked after every step."""

import random
import zlib
from array import array
from collections import Counter

import pytest

from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

VOCABULARY = build_vocabulary()


def checksum(context):
    """Each token depends on the whole context, so any wrong slot of the cache changes the text."""
    return zlib.crc32(array("i", context)) % 200


def mostly_right(context):
    return checksum(context) if len(context) % 4 else 0


def check_invariants(core):
    scheduler, pool, table = core.scheduler, core.scheduler.pool, core.buffers.requests
    owners = Counter(block for sequence in scheduler.running.values() for block in sequence.block_ids)
    assert 0 not in owners and pool.num_free == pool.capacity - len(owners)
    assert not any(sequence.block_ids for sequence in scheduler.waiting)
    assert set(table.is_running.nonzero()[0]) | set(core.buffers.windows.sizes.nonzero()[0]) == set(
        scheduler.running
    )
    for row, sequence in scheduler.running.items():
        blocks, computed = sequence.block_ids, sequence.num_computed_tokens
        assert sequence.row == row and core.buffers.blocks.host[row, : len(blocks)].tolist() == blocks
        assert sequence.length + core.buffers.windows.sizes[row] <= table.capacities[row] == 4 * len(blocks)
        assert all(owners[block] == 1 for block in blocks[len(sequence.block_hashes) :])
        assert (
            core.target.model.cache[blocks].reshape(-1)[:computed].tolist()
            == sequence.tokens[:computed].tolist()
        )


@pytest.mark.parametrize(
    ("method", "nodes"), [(None, None), ("ngram", None), ("draft_model", None), ("draft_model", 6)]
)
@pytest.mark.parametrize("seed", range(3))
def test_every_reply_is_right_and_every_block_comes_back(method, nodes, seed):
    rng = random.Random(seed)
    core = scripted_core(
        VOCABULARY,
        checksum,
        mostly_right if method == "draft_model" else None,
        speculative=method
        and SpeculativeConfig(method, num_speculative_tokens=3, prompt_lookup_min=1, tree_nodes=nodes),
        max_model_len=80,
        max_num_seqs=5,
        max_num_batched_tokens=11,
        block_size=4,
        kv_cache_memory_bytes=4 * 130 * (2 if method == "draft_model" else 1),
        padded=seed == 1,
    )
    stems = [rng.choices(range(200), k=30) for _ in range(3)]

    def request(name):
        prompt = rng.choice(stems)[: rng.randrange(1, 31)]
        return EngineCoreRequest(
            name, prompt, rng.randrange(1, 81 - len(prompt)), SamplingParams(temperature=0)
        )

    strays = []

    def disturb():
        check_invariants(core)
        if rng.random() < 0.1:
            strays.append(f"stray {len(strays)}")
            core.requests.add(request(strays[-1]))
        if strays and rng.random() < 0.2:
            core.requests.abort(rng.choice(strays[-4:]))

    requests, stats = [request(str(number)) for number in range(25)], []
    for sent, reply in zip(requests, generate(core, requests, stats, disturb), strict=True):
        tokens = list(sent.prompt_token_ids)
        for _ in range(sent.max_tokens):
            tokens.append(checksum(tokens))
        assert (sent.prompt_token_ids + reply.ids, reply.finish) == (tokens, "length")
    for name in strays:
        core.requests.abort(name)
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity
    assert sum(report.preemptions for report in stats) and sum(report.prefix_cache_hits for report in stats)


def test_choices_of_one_prompt_share_its_prefill_within_a_step():
    core = scripted_core(VOCABULARY, checksum)
    replies = generate(
        core, [EngineCoreRequest(str(n), list(range(50)), 3, SamplingParams(temperature=0)) for n in range(3)]
    )
    assert [reply.last.cached_tokens for reply in replies] == [0, 48, 48]
    assert replies[0].ids == replies[1].ids == replies[2].ids


def test_a_block_is_found_only_behind_its_whole_prefix_and_salt():
    core = scripted_core(VOCABULARY, checksum, block_size=4)
    a, b, c, d = ([token] * 4 for token in range(1, 5))

    def cached_tokens(prompt, salt=""):
        request = EngineCoreRequest("r", [*prompt, 9], 1, SamplingParams(temperature=0), cache_salt=salt)
        (reply,) = generate(core, [request])
        assert reply.ids == [checksum([*prompt, 9])]
        return reply.last.cached_tokens

    assert [cached_tokens(prompt) for prompt in (a + b, c + d, a + d, b, a + b)] == [0, 0, 4, 0, 8]
    assert [cached_tokens(a + b, salt) for salt in ("x", "y", "x")] == [0, 0, 8]


def test_a_long_prompt_runs_in_chunks_beside_every_decoding_sequence():
    core = scripted_core(VOCABULARY, checksum, max_num_batched_tokens=20, async_scheduling=False)
    batches, forward = [], core.target.forward
    core.target.forward = lambda batch, tokens: (
        batches.append(batch.counts.tolist()) or forward(batch, tokens)
    )
    greedy = SamplingParams(temperature=0)
    generate(core, [EngineCoreRequest("a", [1, 2], 4, greedy), EngineCoreRequest("b", [3] * 50, 2, greedy)])
    assert batches[:4] == [[2, 18], [1, 19], [1, 13], [1, 1]]


def test_the_youngest_is_preempted_and_is_the_first_to_come_back():
    core = scripted_core(
        VOCABULARY, checksum, max_model_len=24, max_num_seqs=2, block_size=4, kv_cache_memory_bytes=4 * 32
    )
    finished = []
    for number in range(3):
        core.requests.add(EngineCoreRequest(str(number), [number], 22, SamplingParams(temperature=0)))
    while core.step(lambda outputs, _: finished.extend(o.request_id for o in outputs if o.finish)):
        assert [sequence.request.id for sequence in core.scheduler.waiting] in ([], ["2"], ["1", "2"])
    assert finished == ["0", "1", "2"]


def test_a_sequence_that_fits_exactly_preempts_nobody():
    core, stats = (
        scripted_core(VOCABULARY, checksum, max_model_len=28, block_size=4, kv_cache_memory_bytes=4 * 32),
        [],
    )
    (reply,) = generate(core, [EngineCoreRequest("r", [1], 27, SamplingParams(temperature=0))], stats)
    assert core.scheduler.pool.capacity == 7 and len(reply.ids) == 27
    assert not sum(report.preemptions for report in stats)
