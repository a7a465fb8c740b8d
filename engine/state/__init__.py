"""The running requests as arrays on the host: one row each, written at admission and changed in place."""
