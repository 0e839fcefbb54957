"""Lets Transformers' `generate` replay its decoding step. docs/graphs.md says when and how."""
