"""`make gpu-report`: all that a card can settle, offline, in minutes."""
