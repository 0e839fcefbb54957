"""What runs JAX. Only export.py, script.py and our kernels import it at once."""
