"""Tokens in, tokens out: the scheduler, the KV cache, models, drafters and the sampler."""
