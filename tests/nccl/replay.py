"""Judge a lab again from its trimmed run folders, with no job started."""

import collections
import dataclasses

from runbook.diagnosis import diagnose
from runbook.lessons import Setup
from runbook.lessons.catalog import load_lab
from runbook.runs import Run

from helpers import ROOT


@dataclasses.dataclass
class Replay(Setup):
    """Hands a proof the run that the lab once made under the same name."""

    asked: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def launch(self, job, name, on_progress=None):
        self.asked[name] += 1
        return Run(self.out / (name if self.asked[name] == 1 else f"{name}-{self.asked[name]}"))


def replay(folder):
    """Runs both proofs, and returns the lab with its broken and fixed runs."""
    broken = Run(folder / "broken")
    labels = broken.manifest["labels"]
    lab = load_lab(labels["lab"], ROOT)
    setup = Replay(lab, lab.settings(labels["parameters"]), folder)
    setup.preparation = lab.prepare(setup)
    fixed = Run(folder / "fixed")
    lab.prove_broken(broken, setup)
    assert fixed.finished or not lab.must_finish
    lab.prove_fixed(fixed, setup)
    return lab, broken, fixed


def assert_replays(folder):
    lab, broken, fixed = replay(folder)
    # Where device-id's guess is right, its broken script finishes.
    expected = None if lab.id == "device-id" and broken.finished else lab.id
    last_start = [fixed, *fixed.restarts][-1]
    assert (diagnose(broken).cause, diagnose(last_start).status) == (expected, "clean")
