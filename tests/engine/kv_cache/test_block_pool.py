"""Random operations on the pool, against a plain model of it, with its invariants checked after each."""

import random
from collections import Counter

import pytest

from thinkgate.engine.kv_cache.block_pool import BlockPool

NUM_BLOCKS = 12
HASHES = [bytes([number]) for number in range(16)]


class Model:
    def __init__(self):
        self.pool, self.holders, self.cached, self.drafted = BlockPool(NUM_BLOCKS), [], {}, set()
        self.evictable = []
        """The next to be evicted comes first."""

    @property
    def references(self):
        return Counter(block for holder in self.holders for block in holder)

    def allocate(self, rng):
        count = rng.randrange(min(self.pool.num_free, 4) + 1)
        num_blank = NUM_BLOCKS - 1 - len(self.references) - len(self.evictable)
        blocks, evicted = self.pool.allocate(count), self.evictable[: max(count - num_blank, 0)]
        assert len(set(blocks) - {0, *self.references}) == count
        assert [block for block in blocks if block in self.evictable] == evicted
        del self.evictable[: len(evicted)]
        self.cached = {key: block for key, block in self.cached.items() if block not in blocks}
        self.drafted -= set(blocks)
        self.holders.append(blocks)

    def free(self, rng):
        if self.holders:
            blocks = self.holders.pop(rng.randrange(len(self.holders)))
            self.pool.free_blocks(blocks)
            self.evictable += [
                b for b in blocks[::-1] if b in self.cached.values() and b not in self.references
            ]

    def cache(self, rng):
        if fresh := sorted(set(self.references) - set(self.cached.values())):
            block, key = rng.choice(fresh), rng.choice(HASHES)
            self.pool.cache_block(block, key)
            if self.cached.get(key) in self.evictable:
                self.evictable.remove(self.cached.pop(key))
            self.cached.setdefault(key, block)

    def share(self, rng):
        blocks = rng.sample(sorted(self.cached.values()), min(len(self.cached), 2))
        self.pool.touch(blocks)
        self.evictable = [block for block in self.evictable if block not in blocks]
        self.holders.append(blocks)

    def draft(self, rng):
        blocks = rng.choice([[], *self.holders])[:2]
        self.pool.mark_drafted(blocks)
        self.drafted.update(blocks)

    def check_invariants(self):
        assert self.pool.num_free == self.pool.capacity - len(self.references) == 11 - len(self.references)
        assert [self.pool.get_cached(key) for key in HASHES] == [self.cached.get(key) for key in HASHES]
        assert self.pool.count_evictable(list(range(NUM_BLOCKS))) == len(self.evictable)
        for blocks in self.holders:
            assert self.pool.count_drafted(blocks) == [*(b in self.drafted for b in blocks), False].index(
                False
            )


@pytest.mark.parametrize("seed", range(4))
def test_the_pool_keeps_its_invariants_after_every_operation(seed):
    rng, model = random.Random(seed), Model()
    for _ in range(1500):
        rng.choice([model.allocate, model.free, model.free, model.cache, model.share, model.draft])(rng)
        model.check_invariants()
