"""`torch-tpu compat`: compares models and test suites with the CPU, and writes tickets."""
