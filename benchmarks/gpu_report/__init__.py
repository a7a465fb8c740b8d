"""`make gpu-report`: all that a GPU can settle, offline, in minutes."""
