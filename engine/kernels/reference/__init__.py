"""Each kernel in plain torch: its definition, and its oracle in tests."""
