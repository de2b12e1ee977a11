"""What the ranks' own lines about their steps show when they are compared."""

import re

import pytest

from runbook.diagnosis import Pasted, diagnose

from diagnosis.samples import (
    BACKWARD,
    BARRIER_CALL,
    C10D,
    GLOO_TIMEOUT,
    RESET,
    stack,
    torchrun,
    traceback,
)


def log(line, ranks=(0, 1, 2), steps=20):
    return "".join(f"{line(rank, step)}\n" for step in range(1, steps + 1) for rank in ranks)


def answer(source):
    diagnosis = diagnose(source)
    return diagnosis.cause or diagnosis.status, diagnosis.culprit_ranks


def nan_from(onsets, healthy=lambda step: 2.5, epoch=100):
    def line(rank, step):
        loss = "nan" if step >= onsets[rank] else f"{healthy(step):.3f}"
        return f"12:00:{step:02} INFO rank {rank} step {(step - 1) % epoch + 1} loss {loss}"

    return line


@pytest.mark.parametrize(
    ("line", "culprits"),
    [
        (nan_from([8, 7, 8]), [1]),
        (nan_from([8, 9, 7]), [2]),
        (nan_from([8, 8, 7], epoch=7), [2]),
        (nan_from([7, 7, 7]), []),
        (nan_from([8, 7, 8], healthy=lambda step: 100.0**step), []),
    ],
    ids=["one first", "one by one", "at an epoch's end", "all at once", "exploding"],
)
def test_the_rank_whose_loss_is_nan_a_step_early_is_named(line, culprits, tmp_path):
    assert answer(Pasted(log(line))) == ("nan-loss", culprits)
    for rank in range(3):
        (tmp_path / f"worker{rank}.log").write_text(log(line, [rank]))
    assert answer(tmp_path) == ("nan-loss", culprits)


@pytest.mark.parametrize("prefix", [r"\1: ", r"[default\1]:"], ids=["srun", "tee"])
def test_a_launchers_prefix_is_enough_to_name_that_rank(prefix):
    labelled = re.sub(r"12:00:\d\d INFO rank (\d) ", prefix, log(nan_from([8, 7, 8])))
    assert "rank" not in labelled
    assert answer(Pasted(labelled)) == ("nan-loss", [1])


def test_a_metric_called_rank_is_no_rank():
    steps = log(lambda _, step: f"step {step} loss {'nan' if step > 5 else 2.5} rank {step}", [0])
    assert list(diagnose(Pasted(steps)).ranks) == []


@pytest.mark.parametrize(
    ("form", "slow", "quick", "expected"),
    [
        ("data_time {} step_time 0.50", 0.45, 0.004, ("straggler", [1])),
        ("sample {}s", 0.45, 0.004, ("straggler", [1])),
        ("data={}ms", 450, 4, ("straggler", [1])),
        ("data_time {} step_time 9.00", 0.45, 0.004, ("clean", [])),
        ("data_time {} step_time 0.50", 0.45, 0.3, ("clean", [])),
        ("data_time {}", 0.009, 0.001, ("clean", [])),
        ("data_time {}", 0.05, 0.001, ("unknown", [])),
    ],
)
def test_a_rank_that_logs_a_long_wait_for_data_is_a_straggler(form, slow, quick, expected):
    def line(rank, step):
        return f"[rank{rank}]: step {step} loss 2.5 {form.format(slow if rank == 1 else quick)}"

    assert answer(Pasted(log(line))) == expected


@pytest.mark.parametrize(("step_s", "expected"), [(0.1, ("straggler", [1])), (2, ("clean", []))])
def test_the_clock_tells_what_a_wait_for_data_costs(step_s, expected):
    def line(rank, step):
        data = 0.08 if rank == 1 else 0.001
        return f"04:10:{step * step_s:06.3f} rank {rank} step {step} loss 2.5 data_time {data}"

    assert answer(Pasted(log(line))) == expected


def test_a_complaint_is_quoted_for_a_rank_that_left_without_a_word():
    waits = stack(0, BACKWARD, RESET) + stack(1, BACKWARD, RESET) + torchrun(1, 1, [0])
    best = diagnose(Pasted(f"world_size=3\nshard 2 not found\nmodel built\n{waits}")).findings[0]
    assert best.culprit_ranks == (2,)
    assert "shard 2 not found" in [line.text for line in best.evidence]


@pytest.mark.parametrize(
    ("lines", "page"),
    [
        ("[rank 2] shard not found\n", "rank-crash"),
        ("[rank 2] shard not found\n[rank 2] using the default\n", "final-step-timeout"),
        ("[rank 1] shard not found\n[rank 2] shard not found\n", "final-step-timeout"),
    ],
)
def test_a_rank_that_left_for_want_of_a_file_did_not_run_out_of_batches(lines, page):
    waits = stack(0, BACKWARD, RESET) + stack(1, BACKWARD, RESET) + torchrun(1, 1, [0])
    best = diagnose(Pasted(f"world_size=3\n{lines}{waits}")).findings[0]
    assert (best.id, best.culprit_ranks) == (page, (2,))


def test_one_slow_batch_makes_no_straggler():
    def line(rank, step):
        return f"rank {rank} step {step} loss 2.5 data_time {3 if (rank, step) == (1, 20) else 0.1}"

    assert answer(Pasted(log(line))) == ("clean", [])


@pytest.mark.parametrize(
    ("remark", "quoted"),
    [("[rank1]: loss 2.5 is good enough", True), ("[rank0]: sent a report", False)],
)
def test_what_a_stray_rank_said_once_is_quoted_or_else_its_last_line(remark, quoted):
    steps = log(lambda rank, step: f"[rank{rank}]: step {step} loss 2.5", steps=4)
    waits = stack(0, BACKWARD) + stack(1, BARRIER_CALL, line=60) + stack(2, BACKWARD)
    waits = waits.replace("[rank1]:     work", "[rank1]:     ^^^^^^^\n[rank1]:     work")
    best = diagnose(Pasted(f"[rank1]: model built\n{steps}{remark}\n{waits}")).findings[0]
    said = [e.text for e in best.evidence if not re.search(r"File|\(\)|RuntimeError", e.text)]
    last = "[rank1]: step 4 loss 2.5"
    assert (best.culprit_ranks, said) == ((1,), [remark if quoted else last])


@pytest.mark.parametrize(
    ("said", "page"),
    [
        ("dropping batch 9", "collective-mismatch"),
        ("batch 9 dropped: too long", "collective-mismatch"),
        ("batch 9 dropped: 0 rows", "final-step-timeout"),
        ("dropping last batch", "final-step-timeout"),
    ],
)
def test_a_dropped_batch_is_a_skipped_one_unless_it_is_the_last(said, page):
    waits = stack(0, BACKWARD) + stack(1, BARRIER_CALL, line=60) + stack(2, BACKWARD)
    assert answer(Pasted(f"[rank1]: {said}\n{waits}")) == (page, [1])


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("update {}: ctc={}", "nan-loss"),
        ("(main) it {:03}  msle {:>8}", "nan-loss"),
        ("round {} objective {}", "unknown"),
        ("round {} objective {:>8}", "unknown"),
    ],
)
def test_a_nan_under_another_name_is_never_clean(form, expected):
    def steps(last):
        lines = log(lambda _, step: form.format(step, last if step > 9 else 2.5), [0])
        return Pasted(f"import torch\n{lines}")

    assert (answer(steps("nan"))[0], answer(steps(2.4))[0]) == (expected, "clean")


def test_training_outlives_the_tracebacks_of_programs_that_it_runs():
    child = (
        'Traceback (most recent call last):\n  File "<string>", line 1, in <module>\nKeyError: 1\n'
    )
    steps = log(lambda _, step: f"{child}step {step} loss 2.5", [0], steps=5)
    assert (answer(Pasted(steps))[0], answer(Pasted(f"torch\n{child}"))[0]) == (
        "clean",
        "script-error",
    )


def test_of_two_ranks_the_one_still_in_a_loop_with_a_break_is_not_blamed(tmp_path):
    script = "for _ in range(9):\n    gather()\n    if done.all():\n        break\nbackward()\n"
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "job.log").write_text(
        stack(0, BACKWARD, line=5) + stack(1, (C10D, "gather"), line=2)
    )
    assert answer(tmp_path / "job.log") == ("collective-mismatch", [])


@pytest.mark.parametrize("tag", ["rank {}:", "12:00:01 | r{} |", "[R{}]", "[r{}/3]"])
def test_the_last_line_of_a_silent_rank_is_quoted_however_it_names_itself(tag):
    said = [f"{tag.format(rank)} opening shard-{rank}.tar" for rank in (2, 0, 1)]
    lines = "\n".join([said[0], "step 1 loss 2.5 r2 0.93", *said[1:], "world_size=3\n"])
    best = diagnose(Pasted(lines + stack(0, BACKWARD) + stack(1, BACKWARD))).findings[0]
    assert best.culprit_ranks == (2,)
    assert [line.text for line in best.evidence if "shard" in line.text] == said[:1]


def test_a_loss_with_a_name_of_its_own_may_follow_the_learning_rate():
    def line(_, step):
        return f"step {step} lr 0.32 train/mse {'nan' if step > 9 else 0.25}"

    assert answer(Pasted(log(line, ranks=[0]))) == ("nan-loss", [])


def test_a_rank_that_alone_resumed_and_ran_out_is_quoted_on_that():
    resumed = "[rank1]: resumed from last.pt at step 12"
    waits = stack(0, BACKWARD) + stack(1, BARRIER_CALL, line=60) + stack(2, BACKWARD)
    best = diagnose(Pasted(f"{resumed}\n[rank1]: step 30 loss 2.5\n{waits}")).findings[0]
    assert resumed in [line.text for line in best.evidence]


@pytest.mark.parametrize(("spread", "hints"), [(0, ["repeated-data"]), (0.01, [])])
def test_equal_losses_on_all_ranks_are_a_hint_even_if_training_finished(spread, hints):
    steps = (
        f'{{"rank": {rank}, "step": {step}, "loss": {2 - step / 10 + rank * spread:.3f}}}\n'
        for step in range(1, 4)
        for rank in range(3)
    )
    result = diagnose(Pasted("".join(steps) + "Training complete\n"))
    assert (result.status, [finding.id for finding in result.findings]) == ("clean", hints)


@pytest.mark.parametrize(
    ("logged", "answer"),
    [(3, ("slow-rank", [2])), (2, ("collective-timeout", [])), (4, ("collective-timeout", []))],
    ids=["one line short", "a buffer may have been lost", "level with the rest"],
)
def test_a_rank_that_lacks_the_last_step_is_stuck_in_it(logged, answer):
    steps = [(rank, n) for n in range(1, 5) for rank in range(3) if rank < 2 or n <= logged]
    log = "".join(f"r{rank} step {n} loss 1.{n}{rank}\n" for rank, n in steps)
    result = diagnose(Pasted(log + traceback(None, GLOO_TIMEOUT)))
    assert (result.cause, result.culprit_ranks) == answer


def test_the_totals_in_the_ranks_steps_are_sizes_of_an_epoch():
    log = "".join(f"[GPU{n}] batch 8/{9 - (n == 2)} | loss 1.{n}\n" for n in range(3))
    result = diagnose(Pasted(log + traceback(None, GLOO_TIMEOUT)))
    assert (result.cause, result.culprit_ranks) == ("final-step-timeout", [2])


@pytest.mark.parametrize(
    ("end", "noted"),
    [
        ("60/200 loss 2.1", True),
        ("190/200 loss 2.1", False),
        ("60/200 loss 2.1\nTraining done", False),
    ],
)
def test_a_clean_log_that_stops_in_mid_training_says_so(end, noted):
    result = diagnose(Pasted(f"step 50/200 loss 2.2\nstep {end}\n"))
    assert (result.status, any("60 of 200" in note for note in result.notes)) == ("clean", noted)
    assert len(result.notes) == noted
