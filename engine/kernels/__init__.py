"""Tensor operations, each as a Triton kernel and as a torch twin that is the CPU path and the oracle."""
