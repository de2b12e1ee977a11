"""Fit a job to its hosts: the device, each node's GPUs and variables, and the memory."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runbook.cluster import devices, machine
from runbook.cluster.backends import Facts
from runbook.cluster.job import Job
from runbook.cluster.site import Site
from runbook.errors import BadInput, CannotRun

WARM_CUDA_VARIABLE = "RUNBOOK_WARM_CUDA"
DEVICE_VARIABLES = {"CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR"}
NETWORK_VARIABLES = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_NET", "NCCL_MNNVL_ENABLE"}


@dataclass(frozen=True)
class Machine:
    """A host, and the nodes of a job that it holds."""

    name: str
    facts: Facts
    nodes: tuple[int, ...]
    is_warm: bool = False
    has_memory_limit: bool = False

    def share(self, job: Job) -> Job:
        slots, needs = ([each[node] for node in self.nodes] for each in (job.slots, job.needs))
        return dataclasses.replace(job, slots=tuple(slots), gpus=tuple(needs))

    @property
    def gpus(self) -> Sequence[str]:
        return list(self.facts["gpus"])


@dataclass(frozen=True)
class Placement:
    job: Job  # fitted to the hosts
    device: str  # cpu or cuda
    reason: str
    warm: bool
    machines: tuple[Machine, ...]
    envs: tuple[dict[str, str], ...]  # one for each node

    def __str__(self) -> str:
        pair = "CUDA with NCCL" if self.device == "cuda" else "the CPU with gloo"
        return f"{pair} ({self.reason})"


def place(
    job: Job, machines: Sequence[Machine], site: Site, base_env: Mapping[str, str] | None = None
) -> Placement:
    """Decide how the job will run, or refuse it."""
    device, reason = choose_device(job, machines)
    if device == "cuda":
        if job.device != devices.SHARED and _short_of_gpus(job, machines):
            job, machines = _shrunk(job, machines)
        job = machine.with_cuda_allowance(job)
    # The fork server stands in for torchrun alone. An import may start CUDA, so that is opt-in.
    may_fork = device == "cpu" or os.environ.get(WARM_CUDA_VARIABLE) == "1"
    warm = may_fork and not (job.cold or job.launcher or job.count_imports_of)
    for each in machines:
        _require_fit(each, each.share(job), device, warm, site)
        job = _limited_to(each, job)

    # The site's own variables win over ours, and so do the network settings of a user's own job.
    theirs = {*site.env, *site.forward} - DEVICE_VARIABLES
    theirs |= NETWORK_VARIABLES.intersection(base_env or ()) if job.as_is else set()
    envs = {node: env for each in machines for node, env in _envs(each, job, device).items()}
    ours = tuple({k: v for k, v in envs[node].items() if k not in theirs} for node in sorted(envs))
    return Placement(job, device, reason, warm, tuple(machines), ours)


def choose_device(job: Job, machines: Sequence[Machine]) -> tuple[str, str]:
    """The device, "cpu" or "cuda", and the reason for it."""
    if job.device == "cpu":
        return "cpu", "as asked"
    if job.device == devices.SHARED:
        return _choose_shared(job, machines[0])
    if not (short := _short_of_gpus(job, machines)):
        return "cuda", "one GPU per rank"
    can_share = machines[0].gpus and len(machines[0].nodes) == len(job.slots)
    hint = f"; device={devices.SHARED} runs them all on one" if can_share else ""
    if job.shrink_to_gpus and all(each.gpus for each in machines):
        return "cuda", f"a rank for each GPU, since {short}{hint}"
    if job.device == "cuda":
        raise CannotRun(
            f"device=cuda needs a GPU for each rank, and {short}{hint}. "
            "Use fewer slots, or device=cpu."
        )
    return "cpu", short + hint if any(each.gpus for each in machines) else "no GPU found"


def _choose_shared(job: Job, host: Machine) -> tuple[str, str]:
    if max(job.needs) > 1 and not job.needs_own_gpus:
        raise BadInput(
            f"device={job.device} takes one rank on each node, because NCCL refuses two ranks of "
            f"one node on one GPU. Use slots={','.join('1' * sum(job.slots))}."
        )
    if not host.gpus:
        raise CannotRun(f"device={job.device} needs a GPU, and torch sees none. Use device=cpu.")
    if job.needs_own_gpus:
        return "cpu", job.needs_own_gpus
    return "cuda", "the nodes share one GPU, which NVIDIA does not support"


def _short_of_gpus(job: Job, machines: Sequence[Machine]) -> str:
    """The hosts that have too few GPUs, in words."""
    return "; ".join(
        f"{each.name} has {len(each.gpus)} GPU(s) for {needed} rank(s)"
        for each in machines
        if len(each.gpus) < (needed := sum(each.share(job).needs))
    )


def _shrunk(job: Job, machines: Sequence[Machine]) -> tuple[Job, list[Machine]]:
    """One node on each host, with a rank for each of its GPUs."""
    slots = tuple(min(len(each.gpus), sum(each.share(job).slots)) for each in machines)
    renumbered = [dataclasses.replace(each, nodes=(node,)) for node, each in enumerate(machines)]
    return dataclasses.replace(job, slots=slots), renumbered


def _require_fit(host: Machine, share: Job, device: str, warm: bool, site: Site) -> None:
    facts = host.facts
    if facts["missing"]:
        raise CannotRun(
            f"On {host.name}, {facts['python']} lacks {', '.join(facts['missing'])}. Install "
            "that there, or name another Python with `python` or `setup` in a cluster file."
        )
    if not facts["address"]:
        raise CannotRun(
            f"{host.name} has no interface {site.interface} with an IPv4 address. Set `interface` "
            f"in the cluster file to one of: {', '.join(facts['interfaces'])}."
        )
    needed = machine.estimate_mib(share, warm, device)
    needed -= machine.WARM_MIB["shared"] if warm and host.is_warm else 0
    if needed > (free := facts["memory"] // machine.MIB):
        raise CannotRun(
            f"{sum(share.slots)} rank(s) on {len(share.slots)} node(s) need about {needed:,} MiB "
            f"of memory, and {host.name} has {free:,} MiB available. Use fewer slots, free some "
            "memory, or ask the scheduler for more."
        )


def _limited_to(host: Machine, job: Job) -> Job:
    """The job with a memory limit that this host can spare its part of."""
    if not job.memory_limit_mib or host.has_memory_limit:  # a full pod harms no other
        return job
    part = sum(host.share(job).slots) / sum(job.slots)
    safe = int(host.facts["memory"] / machine.MIB * machine.SAFE_SHARE / part)
    return dataclasses.replace(job, memory_limit_mib=min(job.memory_limit_mib, safe))


def _envs(host: Machine, job: Job, device: str) -> dict[int, dict[str, str]]:
    """The variables of the host's nodes. Unless they are to share one, their GPUs are disjoint."""
    gpus = host.gpus if device == "cuda" else ()
    free = itertools.cycle(gpus[:1]) if job.device == devices.SHARED else iter(gpus)
    envs = {}
    for node in host.nodes:
        own = list(itertools.islice(free, job.needs[node]))
        envs[node] = devices.node_env(own, host.facts["interface"], job.as_is)
        if own and len(host.nodes) > 1:
            envs[node] |= devices.separate_host_env(node)
    return envs
