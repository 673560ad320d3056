"""The torch.distributed backend, and redistribution of DTensors."""
