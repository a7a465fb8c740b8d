"""The `thinkgate` command and its subcommands."""
