"""Images in the engine: a vision tower encodes them, and its embeddings replace those of their tokens."""
