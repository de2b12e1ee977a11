"""gloo's dumps here come from real ranks. NCCL's are written out, in the form that NCCL gives."""

import json

import pytest

from runbook.diagnosis import diagnose
from runbook.diagnosis.model import Moment, Wait
from runbook.diagnosis.readers.dumps import read_dump
from runbook.diagnosis.rules.waits import is_optional
from runbook.diagnosis.wait_graph import follow_waits, missing_dumps
from runbook.errors import BadInput
from runbook.runs import Frame

from diagnosis.samples import timeouts, torchrun
from helpers import job, launch

CHAIN = """
    from torch._C._distributed_c10d import _dump_fr_trace
    store = dist.distributed_c10d._get_default_store()
    def meet(name):
        store.set(f"{name}{rank}", "")
        store.wait([f"{name}{other}" for other in range(3)])
    def dump(name):
        meet(f"before {name}")
        time.sleep(0.2)  # gloo retires an entry just after the call returns
        with open(f"{name}_{rank}", "wb") as file:
            file.write(_dump_fr_trace())
        meet(f"after {name}")
    left, right, x = dist.new_group([0, 1]), dist.new_group([1, 2]), torch.ones(2)
    def step():
        if rank > 0: dist.all_reduce(x, group=right)
        if rank < 2: dist.all_reduce(x, group=left)
    step()
    dump("healthy")

    if rank < 2:
        work = dist.all_reduce(x, group=right if rank else left, async_op=True)
    dump("chain")
    if rank > 0:
        dist.all_reduce(x, group=left if rank == 1 else right)
    if rank < 2:
        work.wait()

    give_up_after(0.3)
    if rank != 1:
        try:
            dist.all_reduce(x)
        except RuntimeError:
            pass
    dump("timed-out")
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    run = launch(job(CHAIN, slots=(3,)), tmp_path_factory.mktemp("chain"))
    output = run.folder / "output" / "node0"
    return lambda name, ranks=range(3): [read_dump(output / f"{name}_{rank}") for rank in ranks]


def culprits(hang):
    return {culprit.rank: culprit.reason for culprit in hang.culprits}


def test_nobody_waits_in_a_healthy_job(real):
    assert follow_waits(real("healthy")) is None
    assert follow_waits(real("healthy", [0, 2])) is None
    assert follow_waits([]) is None


def test_waits_are_followed_across_groups(real):
    hang = follow_waits(real("chain"))
    assert culprits(hang) == {2: "absent"}
    assert {wait.ranks: wait.awaited for wait in hang.waits} == {(0,): (1,), (1,): (2,)}
    assert (hang.culprits[0].last.op, hang.culprits[0].last.seq) == ("all_reduce", 1)


def test_the_lines_are_the_scripts_own(real):
    hang = follow_waits(real("chain"))
    source = job(CHAIN).files["train.py"].decode().splitlines()
    assert "async_op=True" in source[hang.waits[0].call.line.line - 1]
    assert hang.culprits[0].last.line.function == "step"


def test_a_rank_without_a_dump_is_blamed_last(real):
    hang = follow_waits(real("chain", [0, 1]), world_size=3)
    assert (culprits(hang), hang.missing) == ({2: "no-dump"}, (2,))
    assert culprits(follow_waits(real("chain", [1, 2]))) == {2: "absent"}


def test_dumps_taken_after_the_timeout(real):
    hang = follow_waits(real("timed-out"))
    assert culprits(hang) == {1: "absent"}
    assert [wait.ranks for wait in hang.waits] == [(0, 2)]


def test_of_two_ranks_the_one_that_broke_its_routine_is_blamed(stall):
    hang = follow_waits(map(read_dump, (stall[0].folder / "dumps").iterdir()))
    assert culprits(hang) == {0: "other-operation"}
    assert {wait.ranks: wait.call.op for wait in hang.waits} == {
        (0,): "barrier",
        (1,): "all_reduce",
    }


def test_two_dumps_of_one_rank_are_refused(real):
    with pytest.raises(BadInput, match="both rank 0"):
        follow_waits(real("healthy") + real("chain"))


def call(op="all_reduce", seq=5, group="0", size=8, done=False, p2p=0):
    return {
        "process_group": [group, "undefined"],
        "pg_id": int(group),
        "collective_seq_id": seq,
        "p2p_seq_id": p2p,
        "profiling_name": f"nccl:{op}",
        "input_sizes": [[size]],
        "state": "completed" if done else "scheduled",
        "retired": done,
    }


GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [1, 3]}
WAITS, IDLE = [call()], [call(seq=4, done=True)]
SEND, RECEIVE = [call("send 0->1", 0, "3", p2p=1)], [call("recv 1<-0", 0, "3", p2p=1)]
REPLY, TIMED_OUT = [call("send 1->0", 0, "3", p2p=1)], [call() | {"retired": True}]
PAGES = {
    "p2p-deadlock": "p2p-deadlock",
    "group-order": "group-order",
    "other-operation": "collective-mismatch",
}


def written(folder, ranks, groups=lambda rank: GROUPS):
    """The dumps of ranks with these entries. None stands for a rank that left no dump."""
    for rank, entries in enumerate(ranks):
        config = {name: {"ranks": str(members)} for name, members in groups(rank).items()}
        if entries is not None:
            (folder / f"r{rank}").write_text(json.dumps({"pg_config": config, "entries": entries}))
    return [read_dump(path) for path in folder.iterdir()]


@pytest.mark.parametrize(
    ("ranks", "cause", "blamed"),
    [
        ([WAITS, WAITS, IDLE, WAITS], "absent", [2]),
        ([WAITS, IDLE, IDLE, None], "absent", [1, 2]),
        ([WAITS, WAITS, WAITS, None], "no-dump", [3]),
        ([WAITS] * 4, "all-arrived", []),
        ([WAITS, [call("broadcast")], WAITS, WAITS], "other-operation", [1]),
        ([WAITS, [call(size=9)], WAITS, None], "other-sizes", [1]),
        ([WAITS, WAITS, [call(size=9)], [call(size=9)]], "other-sizes", []),
        ([[call("all_to_all", size=size)] for size in range(4)], "all-arrived", []),
        ([WAITS, WAITS, WAITS, [*IDLE, call(group="2")]], "other-group", [3]),
        ([WAITS, IDLE + SEND, WAITS, IDLE], "absent", [3]),
        ([IDLE, SEND, IDLE, RECEIVE], "all-arrived", []),
        # The root of a broadcast may finish before the last rank comes.
        ([[call("broadcast", done=True)], [call("broadcast")], IDLE, None], "absent", [2]),
        # Rank 0's GPU stopped, while its CPU went on issuing calls.
        ([[call(seq=4), call()], IDLE + WAITS, IDLE + WAITS, WAITS], "stalled", [0]),
        # The parts of a coalesced call are never retired.
        ([WAITS, WAITS, WAITS, [call(seq=4), *IDLE]], "absent", [3]),
        # The watchdog retired the call that timed out, and the rank that is missing never came.
        ([TIMED_OUT, TIMED_OUT, TIMED_OUT, None], "no-dump", [3]),
        ([[call(seq=1)]] * 4, "first-collective", []),
        ([IDLE, [call("recv 0<-1", 0, "3", p2p=1)], IDLE, RECEIVE], "p2p-deadlock", []),
        ([WAITS, WAITS, WAITS, IDLE + RECEIVE], "p2p-deadlock", [3]),
        # In a batch, a rank's receive does not hold up its send.
        (
            [IDLE, [call("recv 0<-1", 0, "3", p2p=1), *SEND], IDLE, RECEIVE + REPLY],
            "all-arrived",
            [],
        ),
        ([[call(seq=1)]] * 3 + [[call(seq=1, group="2")]], "group-order", [3]),
        # Rank 1's all_gather took the bytes of the others' all_reduce, and completed.
        (
            [WAITS, [call("all_gather", done=True), call(seq=6)], WAITS, WAITS],
            "other-operation",
            [1],
        ),
        ([WAITS, [call("all_gather", done=True)], WAITS, WAITS], "other-operation", [1]),
    ],
)
def test_nccl(tmp_path, ranks, cause, blamed):
    hang = follow_waits(written(tmp_path, ranks))
    assert (hang.cause, hang.culprit_ranks) == (cause, blamed)
    if cause in PAGES:
        assert diagnose(tmp_path).cause == PAGES[cause]
    if cause == "stalled":
        pages = [finding.id for finding in diagnose(tmp_path).findings]
        assert pages == ["collective-timeout", "gpu-hardware", "cuda-error"]


@pytest.mark.parametrize(("counter", "expected"), [(4, {1: "absent"}), (5, {0: "stalled"})])
def test_counters_speak_for_a_dump_of_running_calls_only(tmp_path, counter, expected):
    dumps = [(5, [call(group="1")]), (counter, []), (9, WAITS)]
    for rank, (issued, entries) in enumerate(dumps):
        dump = {
            "pg_config": {"0": {"ranks": "[0, 2]"}, "1": {"ranks": "[0, 1]"}},
            "pg_status": {"1": {"last_enqueued_collective": issued}},
            "entries": entries,
        }
        (tmp_path / f"r{rank}").write_text(json.dumps(dump))
    assert culprits(follow_waits(map(read_dump, tmp_path.iterdir()))) == expected


def gloo(seq, second, done=True):
    times = {"time_created_ns": second * 10**9, "timeout_ms": 60_000, "state": "scheduled"}
    return call(seq=seq, done=done) | times | {"profiling_name": "gloo:all_reduce"}


@pytest.mark.parametrize(
    "ranks",
    [
        [[call(done=True)], WAITS, WAITS, WAITS],
        [[call(done=True), call(seq=6)], IDLE, IDLE, IDLE],
        [[gloo(5, 0)], *[[gloo(5, 0, done=False)]] * 3],
        [[gloo(seq, seq) for seq in range(5, 90)], *[[gloo(5, 0)]] * 3],
        [[gloo(5, 0), gloo(6, 1, done=False)], *[[gloo(5, 0, done=False)]] * 3],
    ],
)
def test_a_collective_that_one_rank_has_completed_is_no_hang(tmp_path, ranks):
    assert follow_waits(written(tmp_path, ranks)) is None


@pytest.mark.parametrize("later", [0, 61], ids=["under way together", "after the timeout"])
def test_a_later_call_does_not_show_that_one_completed(tmp_path, later):
    ranks = [[gloo(5, 0), gloo(6, later), gloo(7, later)]] * 3 + [[gloo(4, 0)]]
    assert culprits(follow_waits(written(tmp_path, ranks))) == {3: "absent"}


def test_most_ranks_are_not_blamed_for_what_one_completed(tmp_path):
    hang = follow_waits(written(tmp_path, [[call(done=True), call(seq=6)], WAITS, WAITS, WAITS]))
    assert (hang.cause, hang.culprits) == ("all-arrived", ())


@pytest.mark.parametrize(("dumps", "sure"), [(3, True), (1, False)])
def test_a_few_missing_dumps_are_evidence(tmp_path, dumps, sure):
    hang = follow_waits(written(tmp_path, [WAITS] * dumps))
    assert (hang.cause, hang.sure) == ("no-dump", sure)


def test_a_dump_is_missed_even_if_nobody_waits(tmp_path):
    assert missing_dumps(written(tmp_path, [IDLE, None, IDLE])) == (1, 3)
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.status, diagnosis.findings) == ("unknown", ())
    assert "none of ranks 1, 3" in diagnosis.notes[0]


def test_one_name_for_two_groups_shows_that_they_were_made_in_different_orders(tmp_path):
    def groups(rank):
        return {"0": [0, 1, 2, 3], "1": [2, 3] if rank == 3 else [0, 1, 2]}

    hang = follow_waits(written(tmp_path, [[call(group="1")]] * 4, groups))
    assert (hang.cause, hang.culprit_ranks) == ("group-order", [3])


def test_a_long_ring_of_receives(tmp_path):
    ranks = [[call(f"recv {rank}<-{(rank + 1) % 300}", 0, p2p=1)] for rank in range(300)]
    hang = follow_waits(written(tmp_path, ranks, lambda _: {}))
    assert (hang.cause, hang.culprits, len(hang.waits)) == ("p2p-deadlock", (), 300)


@pytest.mark.parametrize(
    ("report", "page"),
    [(torchrun(0, -6, others=[1, 2, 3]), "slow-rank"), (torchrun(0, -6), "rank-crash")],
)
def test_a_rank_with_no_dump_had_not_crashed_if_its_launcher_stopped_it(tmp_path, report, page):
    written(tmp_path, [WAITS, WAITS, WAITS, None])
    (tmp_path / "job.log").write_text(timeouts(0, 1, 2, seq=5) + report)
    found = diagnose(tmp_path)
    assert (found.cause, found.culprit_ranks) == (page, [3])


@pytest.mark.parametrize(
    ("function", "ran_on", "optional"),
    [("log_loss", True, False), ("log_loss", False, True), ("evaluate", True, True)],
)
def test_a_rank_test_counts_unless_the_rank_only_ran_on_to_a_line(function, ran_on, optional):
    where = {"stack": (Frame("train.py", 9, function),), "loops": (("train.py", 5),)}
    wait = Wait(Moment("job.log"), "", 0, rank_test="if rank == 0", ran_on=ran_on, **where)
    assert is_optional(wait) is optional
