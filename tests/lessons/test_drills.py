import json

import pytest

from runbook import drills
from runbook.diagnosis import diagnose
from runbook.errors import BadInput
from runbook.views.timeline_rows import rank_rows

from helpers import LABS, runbook

FIRST_SEEDS = {drills.draw(seed, {})[0].id: seed for seed in reversed(range(100))}


def test_a_seed_decides_the_lab_the_layout_and_the_culprit():
    def drawn():
        return [(lab.id, given) for lab, given in (drills.draw(seed, {}) for seed in range(100))]

    assert (draws := drawn()) == drawn()
    assert {lab_id for lab_id, _ in draws} == {lab.id for lab in drills.candidates()}
    assert {given["slots"] for _, given in draws} == set(drills.LAYOUTS)
    assert {given.get("culprit") for _, given in draws} == {None, 0, 1, 2, 3}


def test_on_a_shared_gpu_the_same_drill_has_a_node_for_each_rank():
    for seed in range(20):
        lab, usual = drills.draw(seed, {})
        same_lab, shared = drills.draw(seed, {"device": "cuda-shared"})
        assert same_lab.id == lab.id
        assert shared == usual | {"slots": (1,) * sum(usual["slots"]), "device": "cuda-shared"}


@pytest.mark.parametrize(
    ("given", "why"), [({"culprit": 1}, "no parameter 'culprit'"), ({"slots": 2}, "at least 3")]
)
def test_what_would_spoil_it_is_refused(given, why):
    with pytest.raises(BadInput, match=why):
        drills.draw(0, given)


@pytest.mark.parametrize(
    "lab_id",
    [
        pytest.param(lab, marks=[] if lab in ("rank-crash", "preempted") else pytest.mark.soak)
        for lab in sorted(FIRST_SEEDS)
    ],
)
def test_the_evidence_decides_and_gives_no_name_away(lab_id, tmp_path_factory):
    incident = drills.stage(FIRST_SEEDS[lab_id], {"device": "cpu"}, tmp_path_factory.mktemp("x"))
    assert not [path for path in incident.folder.rglob("*") if lab_id in str(path)]
    texts = [path.read_text() for path in incident.evidence.rglob("*") if path.is_file()]
    shown = "\n".join([incident.summary, *texts])
    assert [word for word in (lab_id, "culprit", "# BUG", "broken.py") if word in shown] == []

    found = diagnose(incident.run)
    assert found.cause == lab_id
    # A circle of waits has no culprit. The drill asks for the stage that left the schedule.
    culprit = 0 if lab_id == "p2p-deadlock" else found.culprit_ranks[0]
    assert incident.debrief(lab_id, culprit).passed
    wrong = incident.debrief("disk-full", culprit)
    assert (wrong.passed, wrong.right_rank, wrong.cause) == (False, True, lab_id)


def test_the_commands(tmp_path):
    seed = FIRST_SEEDS["unused-parameters"]
    process = runbook("drill", "--seed", seed, "-p", "device", "cpu", "--json", cwd=tmp_path)
    folder, culprit = json.loads(process.stdout)["drill"], drills.draw(seed, {})[1]["culprit"]
    assert sum(lab in process.stderr for lab in LABS) == len(LABS)  # as choices, all alike
    assert runbook("debrief", folder, "unused-parameters", culprit).returncode == 0
    process = runbook("debrief", folder, "slow-rank", int(not culprit))
    assert process.returncode == 1
    assert "For slow-rank:" in process.stdout and "was a victim" in process.stdout
    assert runbook("debrief", tmp_path, "slow-rank", 0).returncode == 2


@pytest.mark.soak
def test_a_late_rank_is_shown_where_it_was_at_the_timeout(tmp_path):
    """On a node of its own, no launcher ends it, and it dies a step later."""
    given = {"slots": "2,1", "device": "cpu"}
    drawn = ((seed, *drills.draw(seed, given)) for seed in range(500))
    seed = next(s for s, lab, chosen in drawn if lab.id == "slow-rank" and chosen["culprit"] == 2)
    incident = drills.stage(seed, given, tmp_path)
    assert incident.run.ranks[2].ending == "peer left"
    assert "validation.evaluate" in (incident.evidence / "ranks.txt").read_text().splitlines()[3]
    lines = [row.script_line for row in rank_rows(incident.run)]
    assert [line.startswith("at the timeout") for line in lines] == [False, False, True]
    assert "validation.evaluate" in lines[2]
