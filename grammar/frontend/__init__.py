"""From a constraint to the grammar IR."""
