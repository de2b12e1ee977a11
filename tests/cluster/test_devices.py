"""Which device a job gets, given the GPUs that a machine has, and what each node is told."""

import json
import os

import pytest

from runbook.cluster import SHARED, machine, open_cluster
from runbook.cluster.agent import facts
from runbook.cluster.backends.local import SITE
from runbook.cluster.placement import Machine
from runbook.cluster.placement import place as place_on
from runbook.errors import BadInput, CannotRun
from runbook.lessons.catalog import all_labs
from runbook.lessons.outcome import Outcome, conclude

from helpers import ROOT, edit, experiment, job, runbook


def place(gpus, slots, device, /, **options):
    known = facts.gather([], "lo", find_gpus=False) | {"gpus": tuple(gpus)}
    here = Machine("local", known, tuple(range(len(slots))))
    return place_on(job("", slots, device=device, **options), [here], SITE, os.environ)


def variable(placement, name):
    return [env.get(name) for env in placement.envs]


@pytest.fixture(autouse=True)
def roomy_machine(monkeypatch):
    monkeypatch.setattr(facts, "available_memory", lambda: 2**37)


@pytest.mark.parametrize(
    ("wanted", "gpus", "device", "visible", "why"),
    [
        ("auto", "", "cpu", ["", ""], "no GPU found"),
        ("auto", "0", "cpu", ["", ""], "local has 1 GPU(s) for 3 rank(s); device=cuda-shared runs"),
        ("auto", "4671", "cuda", ["4,6", "7"], "one GPU per rank"),
        ("cuda", "012", "cuda", ["0,1", "2"], "one GPU per rank"),
        ("cpu", "012", "cpu", ["", ""], "as asked"),
    ],
)
def test_choice_of_device(wanted, gpus, device, visible, why):
    placement = place(gpus, (2, 1), wanted)
    assert (placement.device, variable(placement, "CUDA_VISIBLE_DEVICES")) == (device, visible)
    assert placement.reason.startswith(why)


def test_cuda_never_falls_back():
    with pytest.raises(CannotRun, match=r"local has 2 GPU\(s\) for 3 rank.*cuda-shared"):
        place("01", (2, 1), "cuda")


@pytest.mark.parametrize(
    ("gpus", "slots", "visible"),
    [
        ("", (1, 2), ["", ""]),
        ("5", (1,), ["5"]),
        ("56", (2,), ["5,6"]),
        ("567", (1, 2), ["5", "6,7"]),
    ],
)
def test_a_job_may_shrink_to_the_gpus(gpus, slots, visible):
    placement = place(gpus, (1, 2), "auto", shrink_to_gpus=True)
    assert (placement.job.slots, variable(placement, "CUDA_VISIBLE_DEVICES")) == (slots, visible)


@pytest.mark.parametrize("device", ["cuda", SHARED])
@pytest.mark.parametrize("gpus", ["5", "567"])
def test_two_ranks_of_one_node_clash_on_request(device, gpus):
    placement = place(gpus, (2,), device, gpus=(1,), shrink_to_gpus=True)
    assert (placement.job.slots, variable(placement, "CUDA_VISIBLE_DEVICES")) == ((2,), ["5"])


@pytest.mark.parametrize("gpus", ["7", "7123"])
def test_nodes_share_the_first_gpu_as_separate_hosts(gpus):
    placement = place(gpus, (1, 1, 1), SHARED, shrink_to_gpus=True)
    assert (placement.device, placement.warm) == ("cuda", False)
    assert variable(placement, "CUDA_VISIBLE_DEVICES") == ["7"] * 3
    assert len(set(variable(placement, "NCCL_HOSTID"))) == 3
    wanted = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
    wanted |= {"NCCL_RUNTIME_CONNECT": "0", "TORCH_NCCL_ENABLE_TIMING": "1"}
    assert all(wanted.items() <= env.items() for env in placement.envs)


def test_nodes_with_their_own_gpus_are_separate_hosts_too():
    assert len({*variable(place("012", (2, 1), "cuda"), "NCCL_HOSTID")} - {None}) == 2
    assert variable(place("012", (3,), "cuda"), "NCCL_HOSTID") == [None]


def test_a_users_own_job_keeps_its_network_settings(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "IB")
    placement = place("01", (1, 1), "cuda", as_is=True)
    assert (
        variable(placement, "NCCL_NET") == variable(placement, "NCCL_RUNTIME_CONNECT") == [None] * 2
    )


def test_sharing_refuses_two_ranks_on_a_node_and_a_cluster():
    with pytest.raises(BadInput, match="Use slots=1,1,1"):
        place("0", (2, 1), SHARED)
    with pytest.raises(BadInput, match="On a cluster, use device=cuda"):
        open_cluster(str(ROOT / "examples/hostfile"), (1, 1), SHARED)


@pytest.mark.parametrize("lab", all_labs(ROOT), ids=lambda lab: lab.id)
def test_each_lab_finds_its_own_layout_on_a_shared_gpu(lab, monkeypatch, tmp_path):
    monkeypatch.setattr(facts, "visible_gpus", lambda: ("0",))
    planned = experiment(lab.id, tmp_path, device=SHARED)
    if lab.id == "heterogeneous-nodes":
        assert planned.settings["slots"] == (2, 1)
        assert "the CPU with gloo (uneven nodes need two ranks on one node" in planned.plan
    else:
        assert planned.settings["slots"] == (1,) * sum(lab.slots)
        assert "NCCL (the nodes share one GPU" in planned.plan


def test_a_lab_that_cannot_share_runs_on_the_cpu_and_needs_a_gpu(material, monkeypatch):
    monkeypatch.setattr(facts, "visible_gpus", lambda: ("0",))
    edit(
        material / "labs/rank-crash/lab.py", "LAB = Lab(", 'LAB = Lab(needs_own_gpus="it says so",'
    )
    lab = experiment("rank-crash", material / "runs", material, device=SHARED)
    result = conclude("rank-crash", lab.attempt("broken"), lab.attempt("fixed"))
    assert (result.status, result.backend, result.shared_gpu) == ("needs-gpu", "gloo", False)
    assert result.reason.startswith("It ran on the CPU, since it says so.")


def test_the_verdict_says_that_the_gpu_was_shared():
    result = Outcome("a", "passed", "", {}, backend="nccl", hosts=["h"], shared_gpu=True)
    assert result.headline == "a: passed (nccl on h, all nodes on one shared GPU)"


@pytest.mark.parametrize("lab_id", ["slow-rank", "heterogeneous-nodes"])
def test_sharing_with_no_gpu_exits_3(lab_id, tmp_path, marked_env):
    env = marked_env | {"CUDA_VISIBLE_DEVICES": ""}
    done = runbook("run", lab_id, "-p", "device", SHARED, "--json", cwd=tmp_path, env=env)
    assert done.returncode == 3
    assert "needs a GPU, and torch sees none" in json.loads(done.stdout)["error"]


def test_cuda_ranks_are_allowed_the_memory_of_a_context(monkeypatch):
    on_cpu, on_gpu = (place("0", (1, 1), d, memory_limit_mib=5000).job for d in ("cpu", SHARED))
    assert (on_cpu.memory_limit_mib, on_gpu.memory_limit_mib) == (5000, 9000)
    monkeypatch.setattr(facts, "available_memory", lambda: 4000 * machine.MIB)
    assert place("0", (1, 1, 1), "cpu", cold=True).device == "cpu"
    with pytest.raises(CannotRun, match="need about 8,850 MiB"):
        place("0", (1, 1, 1), SHARED)


def test_a_memory_limit_is_cut_to_what_the_machine_can_spare():
    assert place("", (1, 1), "cpu", memory_limit_mib=2**24).job.memory_limit_mib == 0.75 * 2**17


def test_cuda_ranks_start_warm_only_on_request(monkeypatch):
    assert not place("01", (2,), "cuda").warm
    monkeypatch.setenv("RUNBOOK_WARM_CUDA", "1")
    assert place("01", (2,), "cuda").warm
