"""What a format of quantized checkpoints has to say: which layers it holds, and what their weights are."""

from __future__ import annotations

from typing import Any, Protocol

from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.modeling.tensor_files import StoredModule


class WeightFormat(Protocol):
    """A layer is known by its tensors and not by the config's lists, so ignored and mixed layers need no rule.

    Each method raises ValueError, with a noun phrase, for what it cannot read.
    """

    name: str
    """For the start-up line."""

    def __init__(self, settings: dict[str, Any]) -> None:
        """From the checkpoint's `quantization_config`."""

    def holds(self, module: StoredModule) -> bool:
        """From the headers alone. False for a layer that is stored in floats."""

    def shape(self, module: StoredModule) -> tuple[int, int]:
        """Outputs and inputs."""

    def read(self, module: StoredModule, outputs: range, inputs: range) -> AnyMatrix:
        """That part, on the module's device, without its bias."""
