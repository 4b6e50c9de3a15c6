"""The `shapward` command. Slow imports are deferred until a command runs, so that `--help` is fast."""
