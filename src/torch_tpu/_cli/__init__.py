"""The subcommands of `torch-tpu`."""
