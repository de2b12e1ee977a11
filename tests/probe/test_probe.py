import json
import sys

import pytest

from runbook.cluster import Job
from runbook.probe.journal import describe

from helpers import job, launch, plain_job


def test_a_stall_is_recorded_with_its_collective_and_line(stall):
    run, _ = stall
    assert "timed out" in [rank.ending for rank in run.ranks]
    assert {rank.ending for rank in run.ranks} <= {"timed out", "peer left"}
    waits = [rank.stuck for rank in run.ranks]
    assert [(w.op, w.seq, w.timeout_s) for w in waits] == [("barrier", 4, 3), ("all_reduce", 4, 3)]
    assert run.source(waits[1].stack[0]) == "dist.all_reduce(torch.ones(2))"
    assert [(rank.steps_done, rank.collectives) for rank in run.ranks] == [(2, 4), (2, 4)]


def test_the_dump_is_from_during_the_stall(stall):
    for rank in (0, 1):
        dump = json.loads((stall[0].folder / f"dumps/rank{rank}.json").read_text())
        assert [entry["retired"] for entry in dump["entries"]] == [True, True, True, False]


def test_a_wait_that_ends_is_no_stall(tmp_path):
    body = """
        time.sleep(rank)
        dist.barrier()
        dist.barrier()
        time.sleep(0.3)
        raise ValueError
    """
    first = launch(job(body), tmp_path).ranks[0]
    assert first.waits[0].op == "barrier"
    assert first.waits[0].resumed
    assert (first.stuck, first.ending) == (None, "ValueError")


@pytest.mark.parametrize(
    ("line", "ending", "has_stack"),
    [
        ("os.abort()", "aborted", True),
        ("os.kill(os.getpid(), 15)", "SIGTERM", True),
        ("os.kill(os.getpid(), 9)", "killed", False),
        ("exit(3)", "exit 3", False),
        ("exit('a message')", "exit 1", False),
        ("exit(0)", "finished", False),
        ("1 +", "SyntaxError", False),
        ("print('Timed out waiting 4000ms'); 1 / 0", "ZeroDivisionError", True),
    ],
)
def test_how_a_rank_ended(tmp_path, line, ending, has_stack):
    script = f"import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{line}"
    run = launch(Job("a.py", {"a.py": script.encode()}, (1,), device="cpu"), tmp_path)
    [rank] = run.ranks
    assert rank.ending == ending
    assert run.finished == (ending == "finished")
    assert [frame.line for frame in rank.stack] == [3] * has_stack


def test_an_abort_in_gloo_is_traced_to_its_line(tmp_path):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        dist.all_reduce(torch.ones(1000 if rank else 10))
    """
    run = launch(job(body, grace_s=1), tmp_path)
    assert run.ranks[0].ending == "size mismatch"
    assert run.source(run.ranks[0].stack[0]).startswith("dist.all_reduce(")


def test_no_event_of_a_script_raises_in_it_or_spoils_the_run(tmp_path):
    body = """
        log, loop = logging.getLogger("runbook.evidence").debug, []
        loop.append(loop)
        log({"loss": 1.5})
        log({"kind": "step", 3: "x", "time": "noon", "self": 1})
        log({"kind": "wait"})
        log({"kind": "sizes", "by": {(1, 2): 3}})
        log({"kind": "loop", "value": loop})
    """
    run = launch(plain_job(body, (1,)), tmp_path)
    kinds = [event["kind"] for event in run.ranks[0].events[1:-1]]
    assert kinds == ["event", "step", "script_wait", "unreadable_event", "unreadable_event"]
    assert run.finished and run.ranks[0].waits == [] and run.seconds > 0


def test_a_frame_between_two_lines_still_has_a_number():
    assert describe([(sys._getframe(), None)])[0][1] == 0


def test_a_thread_that_ends_long_after_the_script_is_no_failure(tmp_path):
    body = "import threading; threading.Timer(2, print, ['uploaded']).start()"
    run = launch(plain_job(body, (1,), stall_s=0.5), tmp_path)
    assert [event["kind"] for event in run.ranks[0].events[-3:]] == ["exit", "stall", "exit"]
    assert run.finished and not run.stalled and "uploaded" in run.ranks[0].log
