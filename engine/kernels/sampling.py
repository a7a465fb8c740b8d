"""Mask, temperature, filters and the Gumbel argmax. `sampling_twin` defines the result."""

from torch import Tensor

from engine.kernels import sampling_twin
from engine.kernels.sampling_twin import SampleRows

__all__ = ["SampleRows", "sample"]


def sample(logits: Tensor, rows: SampleRows) -> Tensor:
    """[rows, vocabulary] to [rows] int32. On a GPU it never waits, and a CUDA graph can hold it."""
    if not logits.is_cuda:
        return sampling_twin.sample(logits, rows)
    # Triton is not installed everywhere that the CPU path runs.
    from engine.kernels import sampling_search

    return sampling_search.sample(logits, rows)
