"""What runs JAX. Only export.py and flash.py import it at once."""
