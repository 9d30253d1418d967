"""The Lightning callbacks: hooks over the plain PyTorch modules."""
