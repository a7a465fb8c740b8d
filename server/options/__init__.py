"""The options of `thinkgate serve`, from a command line, a file or keywords to `Settings`."""
