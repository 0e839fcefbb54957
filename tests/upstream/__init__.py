"""Runs PyTorch's and Transformers' own tests, which are downloaded and never kept here."""
