"""Runs PyTorch's own device-generic tests, which are downloaded and never kept here."""
