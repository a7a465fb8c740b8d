"""The tokens that an image takes in a prompt, worked out from its size alone.

transformers' processors import torch and need the pixels, so the server plans with these. The engine then runs the
real processor with `processor_options`, and refuses a result of another size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

Grid = tuple[int, int]
"""Rows and columns."""

_DEFAULT_MAX_TOKENS = 4096  # Qwen3.5 allows four times as many, and its tower's time grows with their square.
_LOW_DETAIL_PIXELS = 512 * 512
_MAX_ASPECT_RATIO = 200
_MAX_TILED_EDGE = 4096


class ImageLayout(Protocol):
    token: ClassVar[str]
    """Each of its places in an expansion takes one of the tower's embeddings."""
    placeholder: ClassVar[str]
    """What a chat template writes for an image. It holds `token` once."""

    @property
    def max_tokens(self) -> int:
        """About the most embeddings that one image has."""

    def low_detail(self) -> Self:
        """Returns the layout of an image that is sent with `"detail": "low"`."""

    def grid(self, width: int, height: int) -> Grid:
        """Raises ValueError for a shape that the model does not take."""

    def expansion(self, grid: Grid) -> str:
        """Returns the text that replaces the placeholder's `token`."""

    def processor_options(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class PatchLayout:
    """Qwen's: an image keeps its shape, and each token covers a square of `merge_size` patches a side."""

    token: ClassVar[str] = "<|image_pad|>"
    placeholder: ClassVar[str] = "<|vision_start|><|image_pad|><|vision_end|>"

    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int

    @classmethod
    def read(cls, config: Any, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """`stored` has the processor's settings in the checkpoint, and `given` has the operator's."""

        def bound(settings: Mapping[str, Any], name: str, edge: str, default: int) -> int:
            return int(settings.get(name) or (settings.get("size") or {}).get(edge) or default)

        patch_size, merge_size = config.vision_config.patch_size, config.vision_config.spatial_merge_size
        area = (patch_size * merge_size) ** 2
        most = _DEFAULT_MAX_TOKENS * area
        most = bound(
            given, "max_pixels", "longest_edge", min(bound(stored, "max_pixels", "longest_edge", most), most)
        )
        least = bound(
            given, "min_pixels", "shortest_edge", bound(stored, "min_pixels", "shortest_edge", area)
        )
        return cls(patch_size, merge_size, min(least, most), most)

    @property
    def max_tokens(self) -> int:
        return max(self.max_pixels // (self.patch_size * self.merge_size) ** 2, 1)

    def low_detail(self) -> Self:
        most = min(self.max_pixels, _LOW_DETAIL_PIXELS)
        return replace(self, min_pixels=min(self.min_pixels, most), max_pixels=most)

    def grid(self, width: int, height: int) -> Grid:
        if max(width, height) / min(width, height) > _MAX_ASPECT_RATIO:
            raise ValueError(f"one side may be at most {_MAX_ASPECT_RATIO} times the other")
        side = self.patch_size * self.merge_size
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return max(math.floor(height / shrink / side), 1), max(math.floor(width / shrink / side), 1)
        if rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def expansion(self, grid: Grid) -> str:
        return self.token * math.prod(grid)

    def processor_options(self) -> dict[str, Any]:
        size = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}
        return {"size": size, "patch_size": self.patch_size, "merge_size": self.merge_size}


@dataclass(frozen=True)
class TileLayout:
    """SmolVLM's: an image is scaled and cut into square tiles, and a last tile shows all of it.

    The grid counts the tiles that are cut. It is (0, 0) where there is only the last.
    """

    token: ClassVar[str] = "<image>"
    placeholder: ClassVar[str] = "<image>"

    tile_size: int
    tile_tokens: int
    longest_edge: int
    splits: bool

    @classmethod
    def read(cls, config: Any, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        settings, vision = {**stored, **given}, config.vision_config
        edge = (settings.get("size") or {}).get("longest_edge") or 4 * vision.image_size
        return cls(
            tile_size=vision.image_size,
            tile_tokens=(vision.image_size // vision.patch_size // config.scale_factor) ** 2,
            longest_edge=min(edge, _MAX_TILED_EDGE),
            splits=settings.get("do_image_splitting", True),
        )

    @property
    def max_tokens(self) -> int:
        return (math.prod(self.grid(1, 1)) + 1) * self.tile_tokens

    def low_detail(self) -> Self:
        return replace(self, splits=False)

    def grid(self, width: int, height: int) -> Grid:
        edge, across = self.longest_edge, math.ceil(self.longest_edge / self.tile_size)
        if not self.splits or across == 1:
            return 0, 0
        # The processor scales twice, and the second time in floats too, so the order of operations matters.
        wide = width >= height
        short = int(edge / (width / height) if wide else edge * (width / height))
        short = min(max(short + short % 2, 1), edge)
        padded = across * self.tile_size
        down = math.ceil(int(padded / (edge / short) if wide else padded * (short / edge)) / self.tile_size)
        return (down, across) if wide else (across, down)

    def expansion(self, grid: Grid) -> str:
        border, tile, (rows, columns) = "<fake_token_around_image>", self.token * self.tile_tokens, grid
        lines = [
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join([*lines, "\n" * bool(lines), f"{border}<global-img>{tile}{border}"])

    def processor_options(self) -> dict[str, Any]:
        return {
            "size": {"longest_edge": self.longest_edge},
            "max_image_size": {"longest_edge": self.tile_size},
            "do_image_splitting": self.splits,
        }
