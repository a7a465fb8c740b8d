"""The wire protocols: what each route accepts, and how it writes the shared events."""
