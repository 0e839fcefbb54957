"""`torch-tpu run`: runs a program that was written for CUDA.

PyTorch and the libraries must go on seeing that there is no GPU, or they would take their paths for
CUDA. So only the program's own source is changed, as it is loaded: `rewrite` says how. Its strings
stay as they are, and are translated where they name a device. `adapt` covers what the source does
not show, such as `.cuda()` and the devices in a checkpoint.
"""
