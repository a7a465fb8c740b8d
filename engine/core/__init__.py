"""The step, and the host-side state that it works on."""
