"""Plans a TPU run with no TPU: traces one rank's programs, and compiles them with libtpu."""
