"""Errors before the first step, when the ranks do not yet keep pace."""

import pytest

from runbook.diagnosis import Pasted, diagnose

from diagnosis.samples import OOM, PORT_TAKEN, WORLD, timeouts, torchrun, traceback

NO_GROUP = "ValueError: Default process group has not been initialized, please make sure to call"


@pytest.mark.parametrize(
    ("test", "pages", "culprits"),
    [
        ("rank == 0", ["rank-crash"], [0]),
        ("args.profile", ["script-error", "rank-crash"], []),
    ],
)
def test_an_exception_under_a_test_of_the_rank_is_that_ranks_own(tmp_path, test, pages, culprits):
    script = "\n" * 38 + f"def train():\n    if {test}:\n        step(batch)\n"
    (tmp_path / "train.py").write_text(script)
    log = traceback(0, "NameError: name 'step' is not defined") + torchrun(0, 1, (1, 2, 3))
    (tmp_path / "job.log").write_text(log)
    diagnosis = diagnose(tmp_path / "job.log")
    assert [finding.id for finding in diagnosis.findings] == pages
    assert diagnosis.culprit_ranks == culprits


@pytest.mark.parametrize(
    ("name", "culprits"),
    [("Process-1", [0]), ("SpawnProcess-4", [3]), ("Process-2", []), ("Process-1:2", [])],
)
def test_a_childs_number_names_a_rank_that_the_others_lack(name, culprits):
    log = f"{WORLD}Process {name}:\n{traceback(None, OOM, '_bootstrap')}{timeouts(1, 2)}"
    diagnosis = diagnose(Pasted(log))
    assert (diagnosis.cause, diagnosis.culprit_ranks) == ("cuda-oom", culprits)


def test_a_caught_error_of_the_rendezvous_explains_a_missing_process_group():
    assert diagnose(Pasted(traceback(0, NO_GROUP))).cause == "script-error"
    best = diagnose(Pasted(PORT_TAKEN + traceback(0, NO_GROUP))).findings[0]
    assert (best.id, best.variant) == ("rendezvous", "port-in-use")


@pytest.mark.parametrize(
    "message",
    [
        "Ambiguous value for argument 'data.splits=8,1,1'",
        "Could not override 'model'. No match in the defaults list.",
        "Cannot find primary config 'train'. Check that it's in your config search path.",
    ],
)
def test_hydra_refuses_a_command_line_with_no_traceback(message):
    best = diagnose(Pasted(f"{message}\n\n" * 2 + torchrun(0, 1, (1,)))).findings[0]
    assert (best.id, best.variant, best.evidence[0].text) == ("script-error", "arguments", message)
