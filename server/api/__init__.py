"""The OpenAI routes: what each accepts, and how it writes the shared events."""
