"""The `thinkgate` command: flags, settings and the subcommands."""
