"""The CPU kernels: C in `csrc`, built at install where there is a compiler, and called through ctypes."""
