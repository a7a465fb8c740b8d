"""The processes that compile constraints and validate answers."""
