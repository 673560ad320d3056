"""DDP with PyTorch's PowerSGD hook, and several buckets."""

import torch
import torch.distributed as dist
from parallel import RANK, SIZE, blocks, train
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(blocks().cuda(), bucket_cap_mb=0.001)
model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 4, 2), powerSGD_hook.powerSGD_hook)
print("losses:", train(model, "cuda", RANK, SIZE, steps=8).tolist())
dist.destroy_process_group()
