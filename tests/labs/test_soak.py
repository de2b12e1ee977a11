"""`make soak`: the same verdict every time, and under every kind of parameter."""

import collections
import json
import os
import subprocess
import sys

import pytest

from runbook.cluster.agent import facts
from runbook.diagnosis import diagnose
from runbook.runs import Run

from helpers import LABS, ROOT, experiment, outcome

pytestmark = pytest.mark.soak
REPEATS = int(os.environ.get("SOAK_REPEATS", 20))
SAVE, FINAL = "rank0-only-save", "final-step-timeout"
REINIT, UNEVEN, DEVICE = "c10d-reinit", "heterogeneous-nodes", "device-id"
WITH_CULPRIT = (
    *("slow-rank", "collective-mismatch", "rank-crash", "unused-parameters", "preempted"),
    *("dataloader-worker", "straggler", "nan-loss"),
)


def expected(lab_id):
    return "needs-gpu" if lab_id == DEVICE else "passed"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """The GPU tests are apart, so that these expect the same on any machine."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    facts.visible_gpus.cache_clear()


@pytest.fixture(params=["idle", "beside a busy core"])
def load(request):
    spin = "while True: pass" if request.param != "idle" else ""
    with subprocess.Popen([sys.executable, "-c", spin]) as spinner:
        yield request.param
        spinner.kill()


@pytest.mark.parametrize("lab_id", LABS)
def test_repeats(lab_id, load, tmp_path):
    outcomes = [outcome(lab_id, tmp_path) for _ in range(REPEATS)]
    counts = collections.Counter(each.status for each in outcomes)
    print(f"\n{lab_id}, {load}: {dict(counts)}")
    assert counts == {expected(lab_id): REPEATS}, [o.reason for o in outcomes if not o.as_expected]


@pytest.mark.parametrize(
    ("lab_id", "parameters"),
    [
        *(
            (SAVE, {"zero_stage": z, "api": a})
            for z in (1, 2, 3)
            for a in ("deepspeed", "accelerate")
        ),
        *(
            (lab, {"slots": slots})
            for lab in (SAVE, FINAL)
            for slots in ("2", "1,1", "1,3", "4,4,1")
        ),
        *((FINAL, {"seed": seed}) for seed in (3, 4, 100, 2**31 - 1)),
        *((FINAL, {"steps": steps}) for steps in (3, 50)),
        *((lab, {"cold": True}) for lab in (SAVE, FINAL, DEVICE)),
        (UNEVEN, {"slots": "4,1", "launcher": "torchrun"}),
        (UNEVEN, {"slots": "4,4,1"}),
        (UNEVEN, {"slots": "1,2", "launcher": "deepspeed"}),
        (REINIT, {"slots": "2,1", "rendezvous": "etcd", "workers": 1}),
        (REINIT, {"slots": "1,2", "rendezvous": "static", "workers": 1}),
        (DEVICE, {"slots": "4,4,1"}),
        *(
            (lab, {"slots": slots, "culprit": culprit})
            for lab in WITH_CULPRIT
            for slots, culprit in (("1,1", 0), ("2", 1), ("1,3", 0), ("2,2,1", 4))
        ),
        *(("checkpoint-resume", {"slots": slots}) for slots in ("1,1", "1,3")),
        ("rendezvous", {"slots": "1,1,1"}),
        *((SAVE, {"api": "fsdp2", "slots": slots}) for slots in ("1,1", "2,2")),
        *(("p2p-deadlock", {"slots": slots}) for slots in ("1,1", "2,1", "3,3")),
    ],
    ids=str,
)
def test_parameters(lab_id, parameters, tmp_path):
    result = outcome(lab_id, tmp_path, **parameters)
    assert result.status == expected(lab_id), result.reason
    found = diagnose(result.broken_run)
    assert found.cause == (lab_id if result.reproduced else None)
    assert diagnose(result.fixed_run).status == "clean"
    if "culprit" in parameters:
        assert found.culprit_ranks == [parameters["culprit"]]


@pytest.mark.parametrize(
    ("slots", "seed", "left"), [("2,2", 0, 2), ("1,1,1", 0, 2), ("1,1,2", 1, 2)]
)
def test_the_nodes_that_are_left_restart_as_one_job(slots, seed, left, tmp_path):
    result = outcome("node-lost", tmp_path, slots=slots, seed=seed)
    assert result.status == "passed", result.reason
    assert len(Run(result.fixed_run).restarts[-1].ranks) == left
    assert diagnose(result.broken_run).cause == "node-lost"


def test_even_nodes_do_not_reproduce(tmp_path):
    result = outcome(UNEVEN, tmp_path, slots="1,1", launcher="torchrun")
    assert result.status == "not-reproduced"
    assert "Even nodes cannot show this bug" in result.reason


def test_a_large_dataset_meets_the_limit_only_when_spawned(tmp_path):
    lab = experiment(REINIT, tmp_path, dataset_mib=1024)
    broken, fixed = lab.attempt("broken"), lab.attempt("fixed")
    assert (broken.verdict, broken.run.state, fixed.verdict) == ("reproduced", "memory", "fixed")
    assert diagnose(broken.run).cause == REINIT


@pytest.mark.parametrize("cold", [False, True])
def test_the_guard_is_harmless_on_ddp(tmp_path, cold):
    result = outcome(SAVE, tmp_path, api="ddp", cold=cold)
    assert result.status == "not-reproduced", result.reason


@pytest.mark.parametrize("lab_id", LABS)
def test_plain_papermill_on_another_layout(lab_id, tmp_path):
    notebook = ROOT / f"notebooks/{lab_id}.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", "-p", "slots", "1,3"]
    subprocess.run([*command, "--no-progress-bar"], cwd=tmp_path, check=True)
    verdict = json.loads((tmp_path / "runs" / lab_id / "verdict.json").read_text())
    assert (verdict["status"], verdict["parameters"]["slots"]) == (expected(lab_id), "1,3")
