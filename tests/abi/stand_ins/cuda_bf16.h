// nccl.h includes this, and restride uses none of its types.
