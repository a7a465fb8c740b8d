"""Tensor parallelism: rank 0 runs the engine, and follower processes repeat its calls on their shards."""
