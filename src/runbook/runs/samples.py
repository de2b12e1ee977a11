"""The probe's samples of where a rank stood during its latest steps."""

import json
from typing import NamedTuple

from runbook.runs.stacks import Stack, from_script


class StackSample(NamedTuple):
    step_s: float  # the length of the step that it fell into
    pending: bool  # a collective that the rank had issued was unfinished
    stack: Stack


class TimedStep(NamedTuple):
    step_s: float
    collectives_s: float  # on the GPU, by NCCL's own timing


class Profile(NamedTuple):
    optimizer_steps: int = 0
    step_s: tuple[float, ...] = ()
    samples: tuple[StackSample, ...] = ()
    timed_steps: tuple[TimedStep, ...] = ()


def read_profile(text: str, script: str) -> Profile:
    """Empty for a file that is missing, or that is just being copied from its node."""
    try:
        raw = json.loads(text)
        stacks = {
            numbers: from_script((raw["frames"][number] for number in numbers), script)
            for numbers in {tuple(sample[2]) for sample in raw["samples"]}
        }
        samples = (StackSample(s, pending, stacks[tuple(at)]) for s, pending, at in raw["samples"])
        timed = (TimedStep(*step) for step in raw.get("timed_steps", ()))
        return Profile(raw["optimizer_steps"], tuple(raw["step_s"]), tuple(samples), tuple(timed))
    except (ValueError, LookupError, TypeError):
        return Profile()
