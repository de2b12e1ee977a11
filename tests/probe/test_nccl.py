"""How NCCL's words and records are read."""

import os

import pytest

from runbook.probe import gpus, steps
from runbook.probe.recorder import unfinished
from runbook.runs import Rank, endings

WATCHDOG = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
ABORTED, TERMINATED = "Fatal Python error: Aborted", "Current thread 0x1 (most recent call first):"


def ending(backend="nccl", error=None, log="", fault=""):
    events = [{"kind": "joined", "backend": backend}]
    events += [{"kind": "error", "type": "Error", "message": error, "stack": []}] * bool(error)
    return Rank(0, 0, "a.py", events, log, fault, gone=1.0, now=2.0).ending


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        ({"log": WATCHDOG, "fault": ABORTED}, "timed out"),
        ({"log": WATCHDOG, "fault": TERMINATED}, "timed out"),
        ({"log": WATCHDOG, "fault": TERMINATED, "backend": "gloo"}, "SIGTERM"),
        ({"log": WATCHDOG, "error": "printed, and then another error"}, "Error"),
        (
            {"log": "Observed flight recorder dump signal from another rank", "fault": TERMINATED},
            "peer left",
        ),
        ({"error": "NCCL communicator was aborted on rank 1."}, "peer left"),
        ({"error": "ncclRemoteError: A call failed possibly due to a network error"}, "peer left"),
        ({"error": "Last error:\nDuplicate GPU detected : rank 0 and rank 1"}, "shared a GPU"),
        ({"error": "Multiple Ranks are using the same GPU/Partition."}, "shared a GPU"),
        ({"error": "CUDA error: invalid device ordinal"}, "no such GPU"),
        ({"error": "device_id cuda:1 is out of range."}, "no such GPU"),
    ],
)
def test_endings(evidence, expected):
    assert ending(**evidence) == expected


def test_the_watchdogs_line_lacks_a_progress_bars_earlier_states():
    last = f" 80%| 4/5{WATCHDOG}"
    assert endings.recognize(f" 60%| 3/5\r{last}\nframe #0") == ("timed out", last)


def test_finished_calls_are_not_waits_even_if_never_retired():
    def entry(seq, state="scheduled", retired=False, group=0):
        numbers = {"pg_id": group, "collective_seq_id": seq, "p2p_seq_id": 0}
        return {**numbers, "state": state, "retired": retired}

    coalesced = [entry(1), entry(1), entry(1, "completed", retired=True)]
    running = [entry(3), entry(1, group=1)]
    assert unfinished({"entries": [*coalesced, entry(2, "completed"), *running]}) == running
    assert unfinished({}) == []


@pytest.mark.parametrize(
    ("share", "set_by_launcher", "visible"),
    [
        ("4,6", "4,6", "4,6"),
        ("4,6", "0,1", "4,6"),
        ("4,6", "1", "6"),
        ("7", "0,1", "7"),
        ("GPU-a,GPU-b", "0", "GPU-a"),
        ("", "0,1", ""),
    ],
)
def test_a_rank_sees_only_its_nodes_gpus(monkeypatch, share, set_by_launcher, visible):
    monkeypatch.setenv("RUNBOOK_GPUS", share)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", set_by_launcher)
    gpus.confine_to_node()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_a_step_is_timed_only_if_the_recorder_has_all_its_calls():
    ended = [steps.Step(began=n, seconds=1.0, date=100.0 + n) for n in range(4)]
    under_way = steps.Step(began=4, date=104.0)
    # The first step's earlier calls have left the recorder, and the last one's may be running.
    durations = [(100.9, 0.5), (101.2, 0.25), (101.7, 0.125), (102.5, 0.75), (103.1, 0.5)]
    assert steps._timed([*ended, under_way], durations) == [[1.0, 0.375], [1.0, 0.75]]
    assert steps._timed(ended, []) == []
