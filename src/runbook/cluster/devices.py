"""The devices that a job can ask for, and the variables that tell torch and NCCL of them."""

from collections.abc import Sequence

SHARED = "cuda-shared"
DEVICES = ("auto", "cpu", "cuda", SHARED)

COMMON_ENV = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
CPU_ENV = {**COMMON_ENV, "DS_ACCELERATOR": "cpu"}
CUDA_ENV = {
    **COMMON_ENV,
    "DS_ACCELERATOR": "cuda",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or `is_available` starts the driver, and bars a fork
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    # The watchdog sleeps four times this between a timeout and its abort: a minute, by default.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
    "TORCH_NCCL_COORD_CHECK_MILSEC": "100",
    "TORCH_INCLUDE_STACK_TRACE": "0",  # too slow for that wait, and the probe has the stacks
    # torchrun's default, 1, first aborts the communicator, which lets a stuck rank run on.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    # By default NCCL connects each algorithm at its first use, which a timeout of seconds counts.
    "NCCL_RUNTIME_CONNECT": "0",
    "TORCH_NCCL_ENABLE_TIMING": "1",  # or a wait on the GPU cannot be told from work there
}


def default_slots(slots: tuple[int, ...], device: str) -> tuple[int, ...]:
    """The layout as it is or, for a shared GPU, the same ranks on a node each."""
    return (1,) * sum(slots) if device == SHARED else slots


def node_env(gpus: Sequence[str], interface: str, as_is: bool = False) -> dict[str, str]:
    """The variables for a node with these GPUs, or with none."""
    tuning = {} if as_is else CUDA_ENV if gpus else CPU_ENV
    return tuning | {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "RUNBOOK_GPUS": ",".join(gpus),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # or it is a prefix, and eth1 also takes eth10
    }


def separate_host_env(node: int) -> dict[str, str]:
    """The variables that make NCCL treat a local node as a machine of its own."""
    return {
        "NCCL_HOSTID": f"runbook-node{node}",
        "NCCL_NET": "Socket",  # no InfiniBand and no plugin between a machine and itself
        "NCCL_MNNVL_ENABLE": "0",  # with several hosts NCCL probes for an NVLink fabric
    }
