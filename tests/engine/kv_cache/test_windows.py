"""Random arrivals, drafts, redraws and departures through a small cache with a window group."""

import json
import random
import zlib
from array import array
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.support.scripted import ScriptedModel, generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig, StartupError
from thinkgate.engine.kv_cache.layout import blocks_for
from thinkgate.engine.layers.cache_memory import CacheMemory
from thinkgate.engine.modeling.cache_spec import CacheSpec
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

VOCABULARY = build_vocabulary()
WINDOW, CONTEXT = 10, 400
GREEDY = SamplingParams(temperature=0)
# Too few numbers for so many items, so each answer is long and is redrawn.
NEVER = {"type": "array", "items": {"type": "integer", "minimum": 10, "maximum": 99}, "uniqueItems": True}
NEVER = JsonSchema(json.dumps(NEVER | {"minItems": 40, "maxItems": 40}), False)


def checksum(context):
    return zlib.crc32(array("i", context)) % 200


def mostly_right(context):
    return checksum(context) if len(context) % 4 else 0


class WindowedModel(ScriptedModel):
    """Keeps a checksum of each token's context in both groups, and reads back all that a kernel may read."""

    def __init__(self, windowed_layers=3):
        super().__init__(VOCABULARY, checksum)
        specs = CacheSpec((4,), torch.int32), CacheSpec((4 * windowed_layers,), torch.int32, WINDOW)
        self.memory = CacheMemory(specs, torch.device("cpu"))
        self.traits = replace(self.traits, kv_bytes_per_token=self.memory.bytes_per_token, cache_specs=specs)

    def allocate_cache(self, blocks, block_size, windows=None):
        super().allocate_cache(blocks, block_size)
        self.memory.allocate(blocks, block_size, windows)
        self.reach = windows.reach if windows else WINDOW - 1

    def forward(self, batch):
        hidden, view = super().forward(batch), self.memory.view(batch)
        sums, earlier, starts = [0] * len(batch.tokens), {}, batch.query_start_loc.tolist()
        for row, first, end in zip(batch.req_indices.tolist(), starts, starts[1:], strict=False):
            if first == end:
                continue
            start, stop = int(batch.positions[first]), int(batch.positions[end - 1]) + 1
            context = self.cache[batch.block_table[row, : -(-stop // self.cache.shape[1])].numpy()].ravel()
            earlier[row] = [zlib.crc32(context[: place + 1]) >> 1 for place in range(start)]
            for index, place in enumerate(range(start, stop), first):
                skips = 0 if batch.skips is None else int(batch.skips[index])
                seen = [at for at in range(place + 1) if at == place or not skips >> (place - 1 - at) & 1]
                sums[index] = zlib.crc32(context[seen]) >> 1
        for index, pages in enumerate(self.memory.pages):
            pages[view.table(index).blocks, view.table(index).offsets] = torch.tensor(sums)[:, None].int()
        for index, pages in enumerate(self.memory.pages):
            table = view.table(index)
            for row, expected in earlier.items():
                oldest = max(len(expected) - self.reach, 0) if index else 0
                places = torch.arange(oldest, len(expected))
                blocks = table.block_table[row, (places // table.block_size) & table.column_mask]
                assert pages[blocks, places % table.block_size, -1].tolist() == expected[oldest:]
        return hidden

    def move_kv(self, sources, destinations):
        super().move_kv(*(torch.atleast_2d(slots)[0] for slots in (sources, destinations)))
        self.memory.move(sources, destinations)


def serving(model=None, draft=None, **settings):
    defaults = {"max_model_len": CONTEXT, "max_num_seqs": 4, "max_num_batched_tokens": 21, "block_size": 4}
    settings = defaults | {"reasoning": find_format("qwen3")} | settings
    return scripted_core(VOCABULARY, model or WindowedModel(), draft, **settings)


def hold_one_context(monkeypatch):
    def usable_blocks(config, memory, per_block, limits):
        return blocks_for(limits, CONTEXT)

    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", usable_blocks)


def check_invariants(core):
    scheduler, limits, owners = core.scheduler, core.buffers.limits, Counter()
    for row, sequence in scheduler.running.items():
        held = scheduler.blocks.held[row]
        owned = sequence.block_ids + [block for blocks in held.sets for block in blocks]
        assert len(set(owned)) == len(owned) <= blocks_for(limits, CONTEXT)
        owners.update(owned)
    assert 0 not in owners and scheduler.pool.num_free == scheduler.pool.capacity - len(owners)
    for row, sequence in scheduler.running.items():
        held = scheduler.blocks.held[row]
        unfilled = list(held.sets)[len(sequence.block_hashes) - held.first :]
        assert all(owners[block] == 1 for blocks in unfilled for block in blocks)


@pytest.mark.parametrize(
    ("seed", "windowed_layers", "method", "nodes"),
    [(0, 1, None, None), (1, 2, "ngram", None), (2, 5, "draft_model", None), (3, 3, "draft_model", 6)],
)
def test_every_read_finds_its_own_context_and_every_block_comes_back(
    monkeypatch, seed, windowed_layers, method, nodes
):
    rng, stats, strays = random.Random(seed), [], []
    stems = [rng.choices(range(200), k=130) for _ in range(2)]
    hold_one_context(monkeypatch)
    core = serving(
        WindowedModel(windowed_layers),
        mostly_right if method == "draft_model" else None,
        speculative=method
        and SpeculativeConfig(method, None, None, 3, False, prompt_lookup_min=1, tree_nodes=nodes),
        padded=seed == 1,
        max_num_seqs=6,
        max_redraws=1,
    )
    assert core.buffers.limits.windows and core.info.max_model_len == CONTEXT

    def request(name):
        return EngineCoreRequest(
            name, rng.choice(stems)[: rng.randrange(1, 131)], rng.randrange(1, 100), GREEDY
        )

    def disturb():
        check_invariants(core)
        if rng.random() < 0.03:
            strays.append(f"stray {len(strays)}")
            core.requests.add(request(strays[-1]))
        if strays and rng.random() < 0.1:
            core.requests.abort(rng.choice(strays[-3:]))

    requests = [request(str(number)) for number in range(10)]
    redrawn = EngineCoreRequest(
        "r", stems[0][:50], 210, GREEDY, NEVER, Phase.REASONING, streamed=False, thinking_budget=30
    )
    _, *replies = generate(core, [redrawn, *requests], stats, disturb, lockstep=True)
    for sent, reply in zip(requests, replies, strict=True):
        tokens = list(sent.prompt_token_ids)
        for _ in range(sent.max_tokens):
            tokens.append(checksum(tokens))
        assert sent.prompt_token_ids + reply.ids == tokens
    for name in strays:
        core.requests.abort(name)
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity
    for count in ("preemptions", "prefix_cache_hits", "resamples"):
        assert sum(getattr(report, count) for report in stats), count


def test_a_long_sequence_holds_only_its_window_and_the_next_turn_finds_it():
    core, used = serving(), []
    pool, first = core.scheduler.pool, EngineCoreRequest("a", list(range(40)), 201, GREEDY)
    (reply,) = generate(core, [first], between_steps=lambda: used.append(pool.capacity - pool.num_free))
    # A full block has 12 tokens, and a window block has 4.
    assert 240 // 12 < max(used) <= 252 // 12 + 72 // 4
    following = EngineCoreRequest("b", [*first.prompt_token_ids, *reply.ids, 5], 1, GREEDY)
    branching = EngineCoreRequest("c", [*range(30), 99], 1, GREEDY)
    assert [each.last.cached_tokens for each in generate(core, [following, branching])] == [240, 24]


def test_a_thought_that_churns_the_pool_does_not_evict_its_prompts_window(monkeypatch):
    hold_one_context(monkeypatch)
    core = serving()
    thinking = EngineCoreRequest("a", list(range(37)), 200, GREEDY, None, Phase.REASONING, ignore_eos=True)
    generate(core, [thinking])
    (reply,) = generate(core, [EngineCoreRequest("b", list(range(50)), 1, GREEDY)])
    assert reply.last.cached_tokens == 36


def test_a_context_fits_in_less_than_all_of_its_tokens_would_take():
    """All 400 tokens would take 64 bytes each."""
    assert serving(kv_cache_memory_bytes=12_000).info.max_model_len == CONTEXT
    with pytest.raises(StartupError, match=r"A context of 400 tokens needs .* lower --max-model-len to 312"):
        serving(kv_cache_memory_bytes=9_300)
    assert serving(kv_cache_memory_bytes=9_300, max_model_len=312).info.max_model_len == 312


def test_a_context_that_the_window_nearly_covers_keeps_one_group():
    assert serving(max_model_len=60).buffers.limits.windows is None
