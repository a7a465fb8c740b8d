"""From the engine's tokens to the events that every route, whole or streamed, is written from."""
