"""PyTorch's gloo: all_reduce.py RANK ADDRESS PORT BYTES. Each of two ranks sums that many bytes."""

import sys

import torch
from torch import distributed

rank, address, port, size = sys.argv[1:]
distributed.init_process_group("gloo", f"tcp://{address}:{port}", rank=int(rank), world_size=2)
ramp = torch.arange(1 << 18, dtype=torch.int32)
for step in range(int(size) // ramp.nbytes):
    tensor = ramp * (int(rank) + 1) + step
    distributed.all_reduce(tensor)
    if not torch.equal(tensor, 3 * ramp + 2 * step):
        sys.exit(f"a wrong sum at step {step}")
distributed.destroy_process_group()
