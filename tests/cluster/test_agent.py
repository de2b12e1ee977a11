"""The agent as every back end reaches it: its source text, over a shell's standard streams."""

import ast
import contextlib
import dataclasses
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from runbook import probe
from runbook.cluster import agent, launch
from runbook.cluster.agent.server import whole_lines
from runbook.cluster.backends.local import SITE, Local
from runbook.cluster.pool import Pool
from runbook.errors import CannotRun

import helpers
from helpers import plain_job, wait_until

SOURCES = [
    path for package in (agent, probe) for path in Path(package.__file__).parent.glob("*.py")
]


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_what_is_shipped_needs_only_python_and_psutil(source):
    imported = set()
    for statement in ast.walk(ast.parse(source.read_text())):
        if isinstance(statement, ast.Import):
            imported |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom) and statement.level == 0:
            imported.add(statement.module)
    allowed = {
        *sys.stdlib_module_names,
        "psutil",
        *(["torch"] if source.stem in ("forkserver", "hooks") else []),
    }
    assert {name.partition(".")[0] for name in imported} <= allowed


def test_lines_are_passed_on_whole():
    buffer = bytearray()
    pieces = [whole_lines(buffer, data) for data in (b"a", b"b\nc\nd", b"", b"\n")]
    assert (pieces, buffer) == ([b"", b"ab\nc\n", b"", b"d\n"], b"")


def test_the_agent_runs_under_a_python_built_for_an_old_libc(tmp_path):
    """conda's builds lack these functions."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfor name in ('memfd_create', 'pidfd_open', 'copy_file_range'):\n"
        "    vars(os).pop(name, None)"
    )
    site = dataclasses.replace(SITE, env={"PYTHONPATH": str(tmp_path)})
    with contextlib.closing(Pool(Local(site, (1,), "cpu"))) as pool:
        run = launch(plain_job("print('ran')", (1,)), tmp_path / "run", None, pool)
    assert (run.finished, run.ranks[0].log) == (True, "ran\n")


def test_a_replaced_dump_arrives_whole(tmp_path):
    body = """
        import pathlib
        dumps = pathlib.Path(os.environ["RUNBOOK_EVIDENCE"], "dumps")
        for text in ("a long first dump", "second", "third"):
            (dumps / "r.partial").write_text(text)
            (dumps / "r.partial").replace(dumps / "r.json")
            time.sleep(0.3 * (text != "second"))
    """
    helpers.launch(plain_job(body, (1,)), tmp_path)
    assert (tmp_path / "dumps/r.json").read_text() == "third"


def test_the_deadline_holds_while_the_client_reads_nothing(tmp_path, monkeypatch):
    late, stored = tmp_path / "late", []

    def slow_disk(folder, name, offset, data):
        time.sleep(5 * (name == "logs/rank0.log" and name not in stored))
        stored.append(name)

    body = f"print('x' * 9_000_000)\ntime.sleep(3)\nopen({str(late)!r}, 'w')"
    (tmp_path / "run").mkdir()
    monkeypatch.setattr("runbook.runs.write_piece", slow_disk)
    run = helpers.launch(plain_job(body, (1,), deadline_s=2), tmp_path / "run")
    assert (run.state, "logs/rank0.log" in stored, late.exists()) == ("deadline", True, False)


def test_a_frozen_agent_is_given_up_and_then_ends_its_ranks(tmp_path):
    pool = Pool(Local(dataclasses.replace(SITE, silence_s=3), (1,), "cpu"))
    ranks = []

    def freeze(run):
        if run.ranks[0].events and not ranks:
            ranks.append(psutil.Process(run.ranks[0].last("start")["pid"]))
            ranks[0].parents()[2].send_signal(signal.SIGSTOP)  # past the shell and the runner

    with contextlib.closing(pool), pytest.raises(CannotRun, match="it was silent for 3 s"):
        launch(plain_job("time.sleep(600)", (1,)), tmp_path, freeze, pool)
    assert wait_until(lambda: not ranks[0].is_running(), 15)
