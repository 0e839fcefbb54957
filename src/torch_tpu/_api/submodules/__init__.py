"""The submodules of `torch.tpu`, which finds them here."""
