"""The sparse ops as PyTorch ops, under our names and FBGEMM's."""
