"""`record`, `inspect`, `doctor` and the guards on real NCCL. One GPU is enough."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from runbook.cluster import devices
from runbook.cluster.agent import facts
from runbook.inspection import inspect

from helpers import reserved_port, runbook, wait_until
from tests.inspection.jobs import TORCHRUN, end

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not facts.visible_gpus(), reason="needs a GPU")]
SCRIPT = Path(__file__).with_name("train.py")


def record(fault, folder, timing):
    where = ("-p", "device", devices.SHARED, "-p", "slots", "1,1,1", "--out", folder)
    env = os.environ | {"TORCH_NCCL_ENABLE_TIMING": str(int(timing))}
    options = ("--stall-s", 6, "--stop-on-stall", "--json")
    return json.loads(runbook("record", *where, *options, SCRIPT, fault, env=env).stdout)


@pytest.mark.parametrize(
    ("fault", "timing", "expected"),
    [
        ("none", True, []),
        ("none", False, []),
        ("slow-gpu", True, [("straggler", [1])]),
        ("slow-data", True, [("straggler", [1])]),
        ("slow-data", False, [("straggler", [1])]),
        ("nan", False, [("nan-loss", [1])]),
        ("stuck", False, [("slow-rank", [1])]),
        ("raises", False, [("rank-crash", [1])]),
        ("bad-index", True, [("cuda-error", [1])]),
        ("extra-call", False, [("collective-mismatch", [1])]),
    ],
)
def test_record_names_the_cause_and_the_rank(tmp_path, fault, timing, expected):
    findings = record(fault, tmp_path, timing)["findings"]
    assert [(each["id"], each["culprit_ranks"]) for each in findings[:1]] == expected


@contextlib.contextmanager
def under_torchrun(fault, folder):
    env = os.environ | devices.separate_host_env(0) | {"NCCL_SOCKET_IFNAME": "=lo"}
    del env["NCCL_HOSTID"]  # the script gives each rank its own
    with reserved_port() as port, (folder / "job.log").open("w") as log:
        with reserved_port() as ras_port:
            env["NCCL_RAS_ADDR"] = f"127.0.0.1:{ras_port}"
        command = [*TORCHRUN, "--nproc-per-node=3", f"--master-port={port}", SCRIPT, fault]
        launcher = psutil.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
        try:
            yield launcher, (folder / "job.log").read_text
        finally:
            end(launcher)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("endless", (None, [])),
        ("stuck", ("slow-rank", [1])),
        ("extra-call", ("collective-mismatch", [1])),
    ],
)
def test_inspect_names_the_cause_and_the_rank(tmp_path, fault, expected):
    with under_torchrun(fault, tmp_path) as (launcher, log):
        assert wait_until(lambda: "step 19:" in log()), log()
        found = inspect(launcher.pid, out=tmp_path).diagnosis
    assert (found.cause, found.culprit_ranks) == expected
    assert any("ras" in Path(file).name for file in found.files)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("guarded", "Guard 'save' failed: rank 1 waited 2 s for ranks 0, 2"),
        ("placement", "ranks 0-2 share one GPU"),
    ],
)
def test_a_guard_names_the_ranks(tmp_path, fault, said):
    with under_torchrun(fault, tmp_path) as (launcher, log):
        assert launcher.wait(120) == 1
    assert said in log()


def test_doctor_times_an_all_reduce(tmp_path):
    done = runbook("doctor", "--device", devices.SHARED, "--out", tmp_path)
    assert (done.returncode, "nccl" in done.stdout.lower()) == (0, True), done.stdout
