"""What a job needs of a machine: its system, its packages and its memory."""

import dataclasses
import sys
from collections.abc import Iterable

from runbook.cluster.agent import facts
from runbook.cluster.job import Job
from runbook.errors import CannotRun

MIB = 1 << 20
# Covers the heavier lab with the CUDA build of torch; benchmarks/memory.py checks it.
WARM_MIB = {"shared": 1000, "node": 20, "rank": 80}
COLD_MIB = {"shared": 300, "node": 300, "rank": 550}
# A rank's host memory for its context, and the time to make it. Both leave room; see docs/gpus.md.
CUDA_CONTEXT_MIB, CUDA_START_S = 2000, 60
LONGEST_CHAIN = 3  # accelerate starts deepspeed, which starts the launcher of the ranks
SAFE_SHARE = 0.75  # of free memory, for a growing job; the rest covers it between two samples


def require_linux() -> None:
    if sys.platform != "linux":
        raise CannotRun(
            f"Labs need Linux, and this system is {sys.platform}. "
            "Run them in WSL 2, a Linux container or a virtual machine."
        )


def require_packages(modules: Iterable[str]) -> None:
    if missing := facts.missing(modules):
        raise CannotRun(
            f"This needs the `labs` extra; {sys.executable} lacks {', '.join(missing)}. "
            "Install from the same place again with the extra: "
            "`pip install -c constraints.txt '.[labs]'` in a checkout, or "
            "`pip install 'distributed-runbook[labs] @ URL'` with the git or wheel URL."
        )


def estimate_mib(job: Job, warm: bool, device: str = "cpu") -> int:
    cost = WARM_MIB if warm else COLD_MIB
    launchers = len(job.slots) * (LONGEST_CHAIN if job.launcher else 1)
    rank = cost["rank"] + (CUDA_CONTEXT_MIB if device == "cuda" else 0)
    return cost["shared"] + cost["node"] * launchers + rank * sum(job.slots)


def with_cuda_allowance(job: Job) -> Job:
    """The job with its limits raised by what CUDA costs, since they are stated for the CPU."""
    limit = job.memory_limit_mib
    return dataclasses.replace(
        job,
        memory_limit_mib=limit and limit + CUDA_CONTEXT_MIB * sum(job.slots),
        deadline_s=job.deadline_s + CUDA_START_S,
    )
