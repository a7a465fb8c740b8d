"""An inference server for reasoning models: free thinking, then JSON or a tool call that a program can trust."""
