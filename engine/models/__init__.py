"""Models that turn a batch of tokens into hidden states and logits."""
