"""Final validation of a finished answer."""
