"""From a constraint to token masks, and the last check on a finished answer."""
