"""The lookup, FBGEMM's other ops, and TorchRec."""
