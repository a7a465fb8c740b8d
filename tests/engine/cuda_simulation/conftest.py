"""The real engine on a GPU that is not there. Each method is shown to find an error that a test seeds.

A step calls CUDA only through `engine/execution/platform.py`, and the tuner only through its `stopwatch.py`.

- `lazy_platform` has a stream that runs only when it is waited for, and graphs that are replayed with Python values
  frozen and scratch poisoned. It finds a missing upload, a buffer overwritten in flight, an early event, and a
  graph's buffer that was rebound.
- `fake_cuda` has tensors with no storage, at full size, and a model of the allocator. It finds a tensor left on the
  host, a sync in a capture, a compilation after warm-up, and a memory plan that does not hold.
- With a script of each launch's time and whether it is right, `fake_cuda` also finds a slow or wrong candidate that
  was chosen, an operation left untuned, and a rank with other choices.
- Triton's interpreter finds wrong arithmetic, here for a whole request and in `tests/engine/kernels` for each kernel.
  The compiler's tests there find spills and too much shared memory.

What none of these can exercise is left to the tuner's checks, the self-check and `make gpu-report`.
"""
