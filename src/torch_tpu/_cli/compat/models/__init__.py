"""Builds a small random model of each architecture of a library."""
