"""No process outlives its run, however the run or its owner ends."""

import pickle
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager

from runbook.runs import Run

from helpers import job, marked, wait_until

# Each rank leaves an orphan that has its own session and ignores SIGTERM.
STUBBORN = """
    import subprocess
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 600 &"], start_new_session=True)
    report("ready")
"""
HANG = STUBBORN + "    dist.barrier() if rank == 0 else time.sleep(600)"
BOTH_STARTS = pytest.mark.parametrize(
    "cold", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["warm", "cold"]
)


class Owner:
    """The code of a process that launches a job, and a view of what it has started."""

    def __init__(self, folder, env):
        self.folder, self.env = folder / "run", env

    def code(self, body, **options):
        return (
            "import pathlib, pickle\nfrom runbook.cluster import launch, open_cluster\n"
            "pool = globals().get('pool') or open_cluster('local', (1, 1), 'cpu')\n"
            f"launch(pickle.loads({pickle.dumps(job(body, **options))!r}), "
            f"pathlib.Path({str(self.folder)!r}), None, pool)"
        )

    def processes(self):
        return marked(self.env["RUNBOOK_TEST_MARKER"])

    def ranks_are_ready(self):
        started = (self.folder / "manifest.json").exists()
        return started and all(rank.last("ready") for rank in Run(self.folder).ranks)

    def await_hang(self):
        assert wait_until(self.ranks_are_ready)
        assert sum(process.name() == "sleep" for process in self.processes()) == 2

    def assert_only_left(self, count):
        assert self.ranks_are_ready()
        wait_until(lambda: len(self.processes()) == count, 15)
        assert len(self.processes()) == count, [p.cmdline() for p in self.processes()]
        assert not list(Path(self.env["TMPDIR"]).glob("runbook-node-*"))


@pytest.fixture
def owner(tmp_path, marked_env):
    return Owner(tmp_path, marked_env)


@pytest.fixture
def kernel(owner):
    manager = KernelManager(kernel_name="python3")
    manager.start_kernel(env=owner.env)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@BOTH_STARTS
def test_success(owner, cold):
    subprocess.run([sys.executable, "-c", owner.code(STUBBORN, cold=cold)], env=owner.env)
    assert Run(owner.folder).finished
    owner.assert_only_left(0)


def test_deadline(owner):
    subprocess.run([sys.executable, "-c", owner.code(HANG, deadline_s=6)], env=owner.env)
    run = Run(owner.folder)
    assert run.state == "deadline"
    waiter, sleeper = run.ranks
    assert sleeper.ending == "SIGTERM"
    # Each node keeps its own deadline. If the sleeper's comes first, the barrier breaks.
    assert waiter.ending in ("SIGTERM", "peer left")
    assert waiter.stuck.op == "barrier"
    assert [rank.ending for rank in run.before_stop.ranks] == ["running"] * 2
    owner.assert_only_left(0)


@BOTH_STARTS
def test_owner_killed(owner, cold):
    process = subprocess.Popen([sys.executable, "-c", owner.code(HANG, cold=cold)], env=owner.env)
    owner.await_hang()
    process.kill()
    process.wait()
    owner.assert_only_left(0)


def test_owner_killed_during_the_imports(owner, tmp_path):
    importing = tmp_path / "importing"
    (tmp_path / "endless.py").write_text(
        f"import time\nopen({str(importing)!r}, 'w')\ntime.sleep(600)"
    )
    code = owner.code("", imports=("endless",))
    process = subprocess.Popen(
        [sys.executable, "-c", code], env={**owner.env, "PYTHONPATH": tmp_path}
    )
    assert wait_until(importing.exists)
    process.kill()
    process.wait()
    assert wait_until(lambda: not owner.processes(), 15)


def test_kernel_interrupt_ends_the_job_and_keeps_the_imports(owner, kernel):
    manager, client = kernel
    request = client.execute(owner.code(HANG))
    owner.await_hang()
    manager.interrupt_kernel()
    replies = iter(lambda: client.get_shell_msg(timeout=30), None)
    reply = next(each for each in replies if each["parent_header"]["msg_id"] == request)
    assert reply["content"]["ename"] == "KeyboardInterrupt"
    assert Run(owner.folder).state == "interrupted"
    owner.assert_only_left(3)  # the kernel, its agent and the fork server

    owner.folder = owner.folder.with_name("again")
    assert client.execute_interactive(owner.code(STUBBORN), timeout=60)["content"]["status"] == "ok"
    assert Run(owner.folder).finished
    owner.assert_only_left(3)


def test_kernel_restart(owner, kernel):
    manager, client = kernel
    client.execute(owner.code(HANG))
    owner.await_hang()
    manager.restart_kernel()
    owner.assert_only_left(1)  # the new kernel


def test_kernel_killed_with_its_process_group(owner, kernel):
    manager, client = kernel
    client.execute(owner.code(HANG))
    owner.await_hang()
    manager.signal_kernel(signal.SIGKILL)
    owner.assert_only_left(0)


@pytest.mark.parametrize("end", ["timeout", "killed"])
def test_papermill(owner, tmp_path, end):
    notebook = tmp_path / "hang.ipynb"
    cells = [nbformat.v4.new_code_cell(owner.code(HANG))]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), notebook)
    options = ["-k", "python3", "-l", "python", "--execution-timeout", "15"]
    papermill = subprocess.Popen(
        [sys.executable, "-m", "papermill", notebook, notebook, *options],
        env=owner.env,
        stderr=subprocess.PIPE,
    )
    owner.await_hang()
    if end == "killed":
        papermill.kill()
        papermill.wait()
    else:
        assert b"CellTimeoutError" in papermill.communicate(timeout=60)[1]
    owner.assert_only_left(0)
