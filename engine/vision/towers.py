"""transformers' vision towers, run one layer at a time, so that a step can take as much of a pass as it has room for.

No layer makes the host wait for the device. A new family is a subclass, and a row in `TOWERS`.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from thinkgate.engine.images.files import decode
from thinkgate.engine.images.layouts import Grid, ImageLayout, PatchLayout, TileLayout
from thinkgate.engine.protocol import PromptImage

Pass = Generator[int, None, Tensor]
"""Yields the multiply-adds of each layer that it launches, and returns [tokens, the decoder's hidden size]."""


class Tower:
    layout_class: ClassVar[type[PatchLayout | TileLayout]]
    processor_name: ClassVar[str]
    """The class in transformers that needs Pillow alone."""
    has_3d_positions: ClassVar[bool] = False

    modules: nn.ModuleDict
    """Under their names in a checkpoint, after "model.". They have no weights until those are assigned."""
    patches_per_token: int

    def __init__(self, config: Any, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """`stored` has the processor's settings in the checkpoint, and `given` has the operator's."""
        import transformers

        self.layout: ImageLayout = self.layout_class.read(config, stored, given)
        self.token_id: int = config.image_token_id
        self._config = config.vision_config
        self._processor = getattr(transformers, self.processor_name).from_dict(dict(stored))

    def preprocess(self, image: PromptImage) -> NDArray[np.float32]:
        """Decodes, scales and normalizes. This is slow, and may run on any thread."""
        layout = self.layout.low_detail() if image.low_detail else self.layout
        options = layout.processor_options() | {"do_resize": True, "return_tensors": "np"}
        pixels: NDArray[np.float32] = self._processor([decode(image.data)], **options)["pixel_values"]
        return pixels

    def encode(self, pixels: Tensor, grid: Grid) -> Pass:
        """`pixels` is what `preprocess` returned, on the device and in the tower's dtype."""
        raise NotImplementedError

    def scratch_bytes(self, itemsize: int) -> int:
        """A bound on the memory that a pass over the largest image takes. Attention's is linear in its patches."""
        config = self._config
        pixels = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        floats = pixels + 8 * config.hidden_size  # RoPE is applied in float32.
        values = pixels + 8 * config.hidden_size + 2 * config.intermediate_size
        return self.layout.max_tokens * self.patches_per_token * (4 * floats + itemsize * values)

    def _layer_cost(self, patches: int, attended: int) -> int:
        size = self._config.hidden_size
        return patches * size * (4 * size + 2 * self._config.intermediate_size + 2 * attended)


class QwenTower(Tower):
    layout_class = PatchLayout
    processor_name = "Qwen2VLImageProcessorPil"
    has_3d_positions = True

    def __init__(self, config: Any, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        from transformers import AutoModel

        super().__init__(config, stored, given)
        self._visual = AutoModel.from_config(self._config, attn_implementation="sdpa")
        self.modules = nn.ModuleDict({"visual": self._visual})
        self.patches_per_token = self._config.spatial_merge_size**2

    def encode(self, pixels: Tensor, grid: Grid) -> Pass:
        # The model's own `forward` would read the grid back from the device, so the positions are made here.
        projection, count = self._visual.patch_embed.proj, len(pixels)
        hidden = functional.linear(pixels, projection.weight.flatten(1), projection.bias)
        del pixels
        hidden += self._position_embeddings(grid).to(hidden.dtype)
        angles = self._angles(grid, hidden.device)
        rotation, bounds = (angles.cos(), angles.sin()), np.array([0, count])
        for block in self._visual.blocks:
            hidden = block(hidden, cu_seqlens=bounds, position_embeddings=rotation)
            yield self._layer_cost(count, count)
        merged: Tensor = self._visual.merger(hidden)
        return merged

    def _position_embeddings(self, grid: Grid) -> Tensor:
        table, merge = self._visual.pos_embed.weight.float(), self._config.spatial_merge_size
        side, size = int(len(table) ** 0.5), [merge * count for count in grid]
        square = table.T.reshape(1, -1, side, side)
        return self._in_patch_order(
            functional.interpolate(square, size, mode="bilinear", align_corners=True)[0], grid
        )

    def _angles(self, grid: Grid, device: torch.device) -> Tensor:
        """[patches, head size]: half of the pairs turn with a patch's row, and half with its column."""
        config = self._config
        half = config.hidden_size // config.num_heads // 2
        theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
        frequencies = 1 / theta ** (torch.arange(0, half, 2, device=device) / half)
        axes = [torch.arange(config.spatial_merge_size * count, device=device) for count in grid]
        positions = self._in_patch_order(torch.stack(torch.meshgrid(axes, indexing="ij")), grid)
        return (positions[:, :, None] * frequencies).flatten(1).repeat(1, 2)

    def _in_patch_order(self, values: Tensor, grid: Grid) -> Tensor:
        """[size, rows, columns] to [patches, size], in which the patches of a token lie together."""
        merge = self._config.spatial_merge_size
        return values.reshape(-1, grid[0], merge, grid[1], merge).permute(1, 3, 2, 4, 0).flatten(0, 3)


class IdeficsTower(Tower):
    layout_class = TileLayout
    processor_name = "Idefics3ImageProcessorPil"

    def __init__(self, config: Any, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        from transformers import AutoModel
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__(config, stored, given)
        self._vision = AutoModel.from_config(self._config, attn_implementation="sdpa")
        self._connector = Idefics3Connector(config)
        self.modules = nn.ModuleDict({"vision_model": self._vision, "connector": self._connector})
        self.patches_per_token = config.scale_factor**2

    def encode(self, pixels: Tensor, grid: Grid) -> Pass:
        side, outputs = self._config.image_size // self._config.patch_size, []
        # A CPU is kept busy by one tile, and shorter layers are easier to pace.
        for tiles in pixels[0].split(1) if pixels.device.type == "cpu" else pixels:
            whole = tiles.new_ones((len(tiles), side, side), dtype=torch.bool)
            hidden = self._vision.embeddings(pixel_values=tiles, patch_attention_mask=whole)
            for layer in self._vision.encoder.layers:
                hidden = layer(hidden, None)
                yield self._layer_cost(len(tiles) * side**2, side**2)
            outputs.append(self._connector(self._vision.post_layernorm(hidden)))
        return torch.cat(outputs).flatten(0, 1)


TOWERS: dict[str, type[Tower]] = {"qwen3_5": QwenTower, "qwen3_5_moe": QwenTower, "idefics3": IdeficsTower}
"""By the checkpoint's model type."""
