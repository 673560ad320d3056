"""The simulated devices as PyTorch's `sim` device."""
