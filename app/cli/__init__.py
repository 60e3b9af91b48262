"""The `nextpick` command. Commands import lazily, so that `--help` does not import PyTorch."""
