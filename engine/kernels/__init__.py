"""Tensor operations, each as a Triton kernel and as a torch reference that is the CPU path and the oracle."""
