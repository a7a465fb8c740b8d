import pytest
import torch

from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.kv_cache.layout import with_window_group
from thinkgate.engine.modeling.base import ModelTraits
from thinkgate.engine.modeling.cache_spec import CacheSpec


@pytest.mark.parametrize(("asked", "sizes"), [(16, (112, 4)), (256, (256, 8))])
def test_a_block_grows_to_match_a_wide_window_but_a_large_one_stays(asked, sizes):
    """These are V4-Flash's bytes for a token. Blocks of 1,792 tokens would match best."""
    specs = CacheSpec((6880,), torch.uint8), CacheSpec((192512,), torch.uint8, 128)
    limits = BufferLimits(32, 1 << 20, asked, 2048, 0, 0)
    grouped = with_window_group(limits, [ModelTraits("", 1, 0, cache_specs=specs)])
    assert (grouped.block_size, grouped.windows.block_size) == sizes
