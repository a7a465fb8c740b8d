"""Which blocks and recurrent states each sequence owns, and the prefix cache. The tensors are in `layers/`."""
