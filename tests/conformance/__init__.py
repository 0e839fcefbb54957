"""Compares device "tpu" with the CPU on the databases of tests that ship inside torch."""
