"""Tensor parallelism: the driver, rank 0, runs the engine, and worker processes repeat its calls on their shards."""
