"""What the adapters of vLLM and of Transformers' continuous batching share."""
