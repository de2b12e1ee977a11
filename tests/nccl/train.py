"""An ordinary DDP job whose ranks share one GPU. Its argument names what rank 1 does wrong."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from runbook import guards

FAULT, RANK = sys.argv[1], int(os.environ["RANK"])
STEPS, FAULTY_STEP = 30, 20

os.environ.setdefault("NCCL_HOSTID", f"node{RANK}")
torch.cuda.set_device(gpu := torch.device("cuda", 0))
dist.init_process_group("nccl", device_id=gpu)


def has(fault):
    return fault == FAULT and RANK == 1


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        for step in itertools.count(1):
            time.sleep(0.4 if has("slow-data") else 0)
            if has("stuck") and step == FAULTY_STEP:
                os.read(os.pipe()[0], 1)  # stuck
            yield torch.randn(8, 16) * (float("nan") if has("nan") and step == FAULTY_STEP else 1)


class Model(torch.nn.Linear):
    def forward(self, rows):
        torch.cuda._sleep(600_000_000 if has("slow-gpu") else 50_000_000)  # clock cycles
        return super().forward(rows).square().mean()


def train():
    model = DistributedDataParallel(Model(16, 1).to(gpu))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, rows in enumerate(torch.utils.data.DataLoader(Rows(), batch_size=None), 1):
        loss = model(rows.to(gpu))
        if step == FAULTY_STEP:
            if has("raises"):
                raise KeyError("label")
            if has("extra-call"):
                dist.barrier()  # extra-call
            if has("bad-index"):
                loss = loss + rows.to(gpu)[torch.tensor([99], device=gpu)].sum()
            if has("guarded"):
                guards.assert_all_here("save", timeout_s=2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if RANK == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        if step == STEPS and FAULT != "endless":
            return


if FAULT == "placement":
    guards.assert_placement()
try:
    train()
finally:
    if FAULT == "raises":
        dist.barrier()
dist.destroy_process_group()
