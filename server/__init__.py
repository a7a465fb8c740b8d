"""HTTP and the command line: request models, chat templates, replies, metrics."""
