"""Mask, temperature, filters and the Gumbel argmax. `sampling_twin` defines the result."""

from engine.kernels.sampling_twin import SampleRows, sample

__all__ = ["SampleRows", "sample"]
