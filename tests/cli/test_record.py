"""A user's own script, which knows nothing of the kit."""

import json
import os
import signal
import stat
import subprocess
import sys

import pytest

from runbook.runs import Run

from helpers import marked, reserved_port, runbook, wait_until

TRAIN = """\
import torch, torch.distributed as dist
import loading
dist.init_process_group("gloo")
for step in range(5):
    loading.batch(stuck=(step, dist.get_rank()) == (3, 1))  # <b>[bold]
    dist.all_reduce(torch.ones(2))
"""
LOADING = "import time\ndef batch(stuck):\n    time.sleep(600 * stuck)\n"
POSITIONS = """\
rank 1: in no collective
    loading.py:3: time.sleep(600 * stuck)
    called from line 5: loading.batch(stuck=(step, dist.get_rank()) == (3, 1))  # <b>[bold]
rank 0: waiting in all_reduce (call 4 of group 0)
    line 6: dist.all_reduce(torch.ones(2))
    in all_reduce (torch)
    it waits for rank 1
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(TRAIN)
    (tmp_path / "code/loading.py").write_text(LOADING)
    return tmp_path


def test_a_script_runs_in_place_with_its_own_arguments_and_settings(project):
    (project / "code/train.py").write_text(
        "import json, os, sys\njson.dump([sys.argv, dict(os.environ)], open('saw.json', 'w'))"
    )
    mine = {"OMP_NUM_THREADS": "3", "ACCELERATE_X": "y", "GLOO_SOCKET_IFNAME": "z"}
    mine["TMPDIR"] = str(project)
    env = {name: os.environ[name] for name in ("PATH", "HOME")} | mine
    args = ["-p", "a", "b c", "--out", "--help"]
    ours = ["-p", "slots", "1", "--json"]
    process = runbook("record", *ours, "code/train.py", *args, cwd=project, env=env)
    result = json.loads(process.stdout)
    assert (process.returncode, result["finished"], result["findings"]) == (0, True, [])
    argv, saw = json.loads((project / "saw.json").read_text())
    assert argv == [str(project / "code/train.py"), *args]
    assert {name: saw[name] for name in mine} == mine
    assert not {"HF_HUB_OFFLINE", "DS_ACCELERATOR"} & set(saw)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_secret_argument_reaches_the_script_and_no_file(project):
    secret = 'Zq81"xk\\Pw'
    (project / "code/train.py").write_text(
        "import sys\nopen('saw', 'w').write(sys.argv[2])\nprint(sys.argv, 'printed')\n"
        "from urllib.parse import urlencode\nprint(urlencode({'t': sys.argv[2]}))\n"
        "raise ValueError(f'the hub refused {sys.argv[2]}')"
    )
    args = ["--hf_token", secret, "--max_tokens", "512"]
    process = runbook("record", "-p", "slots", "1", "code/train.py", *args, cwd=project)
    assert (process.returncode, (project / "saw").read_text()) == (1, secret)
    run = Run(project / "runs/train")
    written = [path for path in run.folder.rglob("*") if path.is_file()]
    assert run.folder / "timeline.html" in written
    assert [path for path in written if b"Zq81" in path.read_bytes()] == []
    assert "Zq81" not in process.stdout + process.stderr
    assert run.manifest["commands"][0][-4:] == ["--hf_token", "[masked]", "--max_tokens", "512"]
    assert run.first_error["message"] == "the hub refused [masked]"
    assert "'512'] printed" in run.ranks[0].log
    assert mode(run.folder) == 0o700


@pytest.mark.parametrize(("folder", "private"), [("new", True), ("empty", True), ("code", False)])
def test_the_probe_keeps_its_evidence_private_and_a_shared_folder_shared(project, folder, private):
    (project / "code/train.py").write_text("")
    (project / "empty").mkdir()
    before = mode(project / "code")
    for _ in range(2):
        probe = [sys.executable, "-m", "runbook.probe", folder, "code/train.py"]
        subprocess.run(probe, cwd=project, check=True)
    assert mode(project / folder) == (0o700 if private else before)
    inner = [project / folder / part for part in ("events", "dumps", "stacks", "samples", "job")]
    assert {mode(path) for path in [*inner, project / f"{folder}-earlier"]} == {0o700}


def test_a_hang_is_explained_long_before_its_timeout(project, marked_env):
    options = ["-p", "slots", "1,1", "-p", "device", "cpu", "--stall-s", "2", "--json"]
    with (project / "said").open("w") as said:
        client = subprocess.Popen(
            [sys.executable, "-m", "runbook", "record", *options, "code/train.py"],
            **{"cwd": project, "env": marked_env, "stdout": subprocess.PIPE, "stderr": said},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    assert wait_until(lambda: POSITIONS in (project / "said").read_text())
    run = Run(project / "runs/train")
    assert (run.running, run.ranks[0].stuck.timeout_s) == (True, 1800)
    dumps = [json.loads((run.folder / f"dumps/rank{n}.json").read_text()) for n in (0, 1)]
    assert [len(dump["entries"]) for dump in dumps] == [4, 3]

    client.send_signal(signal.SIGINT)
    result = json.loads(client.communicate(timeout=60)[0])
    best = result["findings"][0]
    assert (client.returncode, best["id"], best["culprit_ranks"]) == (1, "slow-rank", [1])
    page = (run.folder / "timeline.html").read_text()
    assert "&lt;b&gt;[bold]" in page and 'src="data:image/svg' in page and "<script" not in page
    assert wait_until(lambda: not marked(marked_env["RUNBOOK_TEST_MARKER"]), 15)


def test_the_probe_under_a_jobs_own_launcher(project, marked_env):
    (project / "rec/events").mkdir(parents=True)
    for earlier in ("rank0.jsonl", "rank7.jsonl"):
        (project / "rec/events" / earlier).write_text("from an earlier run\n")
    env = {**marked_env, "RUNBOOK_STALL_S": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with reserved_port() as port, (project / "said").open("w") as said:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}"]
        command = [*torchrun, "--nproc-per-node=2", "-m", "runbook.probe", "rec", "code/train.py"]
        launcher = subprocess.Popen(command, cwd=project, env=env, stderr=said)
        assert wait_until(lambda: "runbook report" in (project / "said").read_text())
        assert wait_until(lambda: POSITIONS in runbook("report", "rec", cwd=project).stdout)
        result = json.loads(runbook("report", "rec", "--json", cwd=project).stdout)
        launcher.terminate()
        launcher.wait()
    best = result["findings"][0]
    assert (best["id"], best["culprit_ranks"]) == ("slow-rank", [1])
    assert len(list(project.glob("rec-earlier/events/*"))) == 2


def test_the_probe_alone_keeps_the_exit_code_and_other_peoples_files(project):
    (project / "code/train.py").write_text("import sys\nsys.exit(int(sys.argv[1]))")
    probe = [sys.executable, "-m", "runbook.probe", "rec", "code/train.py"]
    for code in (7, 0):
        assert subprocess.run([*probe, str(code)], cwd=project).returncode == code
        run = Run(project / "rec")
        assert (run.state, run.finished) == ("ended", code == 0)
    (project / "rec/manifest.json").write_text("mine")
    assert subprocess.run([*probe, "0"], cwd=project).returncode == 1
    assert (project / "rec/manifest.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "is no Python script"),
        (["-p", "seed", "1", "code/train.py"], "no parameter 'seed'"),
        (["--send", "../x.py", "code/train.py"], "Cannot send ../x.py"),
    ],
)
def test_refusals_come_first(project, args, message):
    process = runbook("record", *args, cwd=project)
    assert (process.returncode, message in process.stderr) == (2, True)
    assert not (project / "runs").exists()


def test_a_thread_that_keeps_a_rank_alive_is_reported_under_its_own_launcher(project):
    (project / "code/train.py").write_text(
        "import threading, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier()\n"
        "threading.Thread(target=input).start()\n"
    )
    probe = [sys.executable, "-m", "runbook.probe", "rec", "code/train.py"]
    env = os.environ | {"RUNBOOK_STALL_S": "1", "GLOO_SOCKET_IFNAME": "lo"}
    events = project / "rec/events/rank0.jsonl"

    def report():
        os.utime(project / "rec/manifest.json", (0, 0))  # the probe's heartbeat has long ended
        said = json.loads(runbook("report", "rec", "--json", cwd=project).stdout)
        return said["status"], [finding["id"] for finding in said["findings"]]

    with subprocess.Popen(probe, cwd=project, env=env, stdin=subprocess.PIPE) as rank:
        wait_until(lambda: events.exists() and '"thread"' in events.read_text())
        assert report() == ("found", ["teardown"])
        rank.communicate(b"\n")
    assert report() == ("clean", [])
