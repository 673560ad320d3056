"""Fusion of PyTorch's ops: for `rs.fuse` on its tensors, and as a backend of torch.compile."""
