"""Chooses each kernel by timing its candidates on the GPU that serves.

Kernels import only `operation` and `choices`. Start-up uses the rest.
"""
