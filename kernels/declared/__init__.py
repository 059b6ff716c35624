"""The bench for kernels that a search space file declares."""
