"""From a constraint to token masks, and final validation on a finished answer."""
