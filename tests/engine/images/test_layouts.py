"""The tokens that the server plans for an image are those that transformers' processor makes."""

import random

import pytest
import transformers
from PIL import Image

from thinkgate.engine.images.layouts import PatchLayout, TileLayout


def sizes(longest):
    rng = random.Random(0)
    return [
        (1, 1),
        (1, 150),
        (199, 1),
        *((rng.randint(2, longest), rng.randint(2, longest)) for _ in range(60)),
    ]


def process(processor, layout, size, **options):
    return processor([Image.new("RGB", size)], return_tensors="np", **layout.processor_options(), **options)


def test_patches():
    layout, processor = PatchLayout(4, 2, 256, 4096), transformers.Qwen2VLImageProcessorPil()
    for size in sizes(130):
        _, rows, columns = process(processor, layout, size)["image_grid_thw"][0]
        assert layout.grid(*size) == (rows // 2, columns // 2), size
    with pytest.raises(ValueError, match="200 times"):
        layout.grid(1, 201)


@pytest.mark.parametrize("layout", [TileLayout(16, 4, 64, True), TileLayout(16, 4, 41, True)])
def test_tiles(layout):
    processor = transformers.Idefics3ImageProcessorPil()
    for each in (layout, layout.low_detail()):
        for size in sizes(100):
            result = process(processor, each, size, return_row_col_info=True)
            assert each.grid(*size) == (result["rows"][0][0], result["cols"][0][0]), size


def test_the_operators_size_wins_over_the_default_cap_and_the_checkpoints():
    config, stored = transformers.Qwen3_5Config(), {"size": {"shortest_edge": 65536, "longest_edge": 1 << 24}}
    assert PatchLayout.read(config, stored, {}).max_tokens == 4096
    assert PatchLayout.read(config, stored, {}).low_detail().max_tokens == 256
    assert PatchLayout.read(config, stored, {"max_pixels": 1 << 23}).max_tokens == 8192
    assert PatchLayout.read(config, stored, {"size": {"longest_edge": 1024}}).grid(900, 900) == (1, 1)
