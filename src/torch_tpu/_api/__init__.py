"""What makes up `torch.tpu`. The module that PyTorch knows by that name is device.py."""
