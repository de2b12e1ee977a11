"""Ranks that answer a timeout with a lower count of calls. tests/nccl has whole logs of these."""

import pytest

from runbook.diagnosis import Pasted, diagnose

from diagnosis.samples import DONE, WORLD, aborted, alerted, timeout, timeouts, watchdog_stack

BEHIND = timeouts(0, 1, 3) + alerted(2, 4409)


def answer(log):
    result = diagnose(Pasted(WORLD + log))
    return result.cause, result.culprit_ranks


def steps(form, own, others=(1, 2)):
    logged = sorted((n, rank) for rank in range(4) for n in (own if rank == 2 else others))
    return "".join(f"{form.format(rank)} step {n} loss 2.{rank}{n}\n" for n, rank in logged)


@pytest.mark.parametrize("form", ["[rank {}]", "{}:", "[default{}]:"])
@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ((1, 3), "collective-mismatch"),
        ((1, 2, 3), "slow-rank"),  # the others may have been about to log it
        ((1,), "slow-rank"),
        ((2,), "slow-rank"),
    ],
)
def test_a_step_was_left_out_only_if_the_rank_got_further_than_the_rest(form, own, cause):
    assert answer(steps(form, own) + BEHIND) == (cause, [2])


@pytest.mark.parametrize(("skipper", "cause"), [(2, "collective-mismatch"), (1, "slow-rank")])
def test_an_earlier_skip_counts_if_it_was_that_ranks(skipper, cause):
    skip = f"[rank {skipper}] out of memory, skipping batch\n"
    assert answer(skip + steps("[rank {}]", (1, 2)) + BEHIND) == (cause, [2])


def test_a_majority_that_is_behind_is_not_slow():
    log = timeout(1) + "".join(alerted(rank, 4409) for rank in (0, 2, 3))
    assert answer(log) == ("collective-mismatch", [])


def test_a_rank_that_timed_out_in_an_earlier_call_was_not_late():
    log = timeouts(0, 1, 3) + timeout(2, seq=4409) + alerted(2, 4409)
    assert answer(log) == ("collective-timeout", [])


@pytest.mark.parametrize(
    ("function", "cause"), [("training_step", "final-step-timeout"), ("barrier", "slow-rank")]
)
def test_a_rank_that_logged_the_end_ran_out_only_if_the_others_still_train(function, cause):
    waits = (timeout(r) + watchdog_stack(r, (function, "train.py:41")) for r in (1, 2, 3))
    log = "step 7 loss 2.1\n" + DONE + "".join(waits) + alerted(0, 4409)
    assert answer(log) == (cause, [0])


@pytest.mark.parametrize(("logs_steps", "culprits"), [(True, [2]), (False, [])])
def test_nccls_lost_peer_is_named_only_if_its_own_output_shows(logs_steps, culprits):
    log = steps("[rank {}]", (1, 2) if logs_steps else ()) + "".join(map(aborted, (0, 1, 3)))
    best = diagnose(Pasted(WORLD + log)).findings[0]
    assert (best.id, list(best.culprit_ranks)) == ("rank-crash", culprits)
