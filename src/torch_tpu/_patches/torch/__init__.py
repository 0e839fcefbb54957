"""Changes to torch, where it has no hook for a device like ours."""
