"""From a conversation to prompt tokens, and the phase in which the reply starts."""
