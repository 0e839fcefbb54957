"""The paths from which kernels published for Google's backend import."""
