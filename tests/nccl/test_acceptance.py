"""`make accept-gpu`, rehearsed on the CPU, and the replay of the run folders that it keeps."""

import json
import socket
import subprocess
import sys
import tarfile

import pytest

from runbook.errors import ExpectationFailed

from acceptance import smoke
from acceptance.report import Report, Result
from helpers import ROOT, edit
from nccl.replay import assert_replays, replay

LAB = "preempted"  # its proof starts two more jobs, which a replay must find too


def accept(*args, env=None):
    command = [sys.executable, "-m", "acceptance", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """Two stages, each run alone."""
    out = tmp_path_factory.mktemp("accept")
    for stage in ("smoke", "labs"):
        done = accept(stage, "--lab", LAB, "--device", "cpu", "--out", out)
        assert done.returncode == 0, done.stdout + done.stderr
    return out


def test_stages_add_up_to_one_report_and_a_rehearsal_accepts_nothing(rehearsal):
    report = json.loads((rehearsal / "report.json").read_text())
    statuses = {
        (stage, name): result["status"]
        for stage, results in report["stages"].items()
        for name, result in results.items()
        if result["status"] != "not run"
    }
    assert statuses == {("smoke", "smoke"): "passed", ("labs", LAB): "passed"}
    assert report["accepted"] is False and report["machine"]["torch"]
    assert "say nothing of NCCL" in (rehearsal / "report.md").read_text()


def test_the_archive_holds_the_logs_and_the_dumps(rehearsal):
    with tarfile.open(rehearsal / "evidence.tar.gz") as archive:
        names = "\n".join(archive.getnames())
    for part in ("report.md", "smoke/dumps/rank0.json", "broken/logs/node0.log", "command.log"):
        assert part in names


def test_trimmed_runs_name_no_folder_or_host_of_the_machine(rehearsal):
    text = "".join(path.read_text() for path in rehearsal.glob("trimmed/**/*.*"))
    assert "/python/" in text and sys.prefix not in text
    assert f'"{socket.gethostname()}"' not in text


def test_trimmed_runs_replay_and_a_damaged_one_does_not(rehearsal):
    assert_replays(folder := rehearsal / "trimmed" / LAB)
    edit(folder / "requeued/events/rank0.jsonl", '"value": ', '"value": 1')
    with pytest.raises(ExpectationFailed, match="The requeued job lacks some of the state"):
        replay(folder)


def test_with_no_gpu_it_exits_3(marked_env, tmp_path):
    done = accept("--out", tmp_path, env=marked_env | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "torch sees no GPU" in done.stderr) == (3, True)


def test_gloo_cannot_pass_the_smoke_test_of_a_gpu(rehearsal):
    checks = smoke.check(smoke.Run(rehearsal / "smoke/smoke"), on_gpu=True)
    failed = [claim for claim, holds in checks.items() if not holds]
    assert failed == ["the ranks joined", "the watchdog wrote a dump", "the probe saw GPU memory"]


@pytest.mark.parametrize(
    ("last", "accepted"),
    [("passed", True), ("needs-gpu", True), ("not-reproduced", False), ("failed", False)],
)
def test_a_machine_is_accepted_only_when_all_has_run_well(tmp_path, last, accepted):
    report = Report(tmp_path, {"gpus": ["a"]}, {"labs": ["one", "two"]})
    report.record("labs", "one", Result("passed", device="cuda"))
    assert not report.accepted
    report.record("labs", "two", Result(last, device="cuda"))
    assert report.accepted is accepted
    assert not Report(tmp_path, {"gpus": ["another"]}, {"labs": ["one"]}).accepted
