"""Changes to torch and to other libraries."""
