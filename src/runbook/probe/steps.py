"""How long a rank's training steps take, and where it stands in them."""

import time
from bisect import bisect
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .journal import Stack
from .recorder import Durations

KEPT_STEPS, KEPT_SAMPLES = 200, 600  # the latest, so that a long run's file does not grow


@dataclass
class Step:
    began: float | None  # None for start-up, which the first step ends
    seconds: float | None = None
    date: float = field(default_factory=time.time)  # of its start, by the recorder's clock


class Steps:
    """A step ends with the optimizer's. In a job that has none, each collective ends one."""

    def __init__(self) -> None:
        self._current, self.optimized = Step(None), 0
        self._lengths: deque[float] = deque(maxlen=KEPT_STEPS)
        self._ended: deque[Step] = deque(maxlen=KEPT_STEPS)
        self._samples: deque[tuple[Step, bool, Stack]] = deque(maxlen=KEPT_SAMPLES)

    def optimizer_stepped(self) -> None:
        if not self.optimized:
            self._current = Step(None)
            self._lengths.clear()
            self._ended.clear()
            self._samples.clear()
        self.optimized += 1
        self._end(1)

    def collectives_issued(self, count: int) -> None:
        if count > 0 and not self.optimized:
            self._end(count)

    def _end(self, count: int) -> None:
        now = time.monotonic()
        step, self._current = self._current, Step(now)
        if step.began is not None:
            step.seconds = now - step.began
            self._ended.append(step)
            self._lengths.extend([step.seconds / count] * min(count, KEPT_STEPS))

    def sample(self, pending: bool, stack: Stack) -> None:
        self._samples.append((self._current, pending, stack))

    def describe(self, durations: Durations) -> dict[str, Any]:
        """The contents of `samples/rankN.json`. Each frame is written once, and then numbered."""
        frames: dict[tuple[str, int, str], int] = {}
        samples = [
            [round(step.seconds, 4), pending, [frames.setdefault(f, len(frames)) for f in stack]]
            for step, pending, stack in self._samples.copy()
            if step.seconds is not None
        ]
        return {
            "optimizer_steps": self.optimized,
            "step_s": [round(seconds, 4) for seconds in self._lengths.copy()],
            "frames": list(frames),
            "samples": samples,
            "timed_steps": _timed([*self._ended.copy(), self._current], durations),
        }


def _timed(steps: list[Step], durations: Durations) -> list[list[float]]:
    """Each step's length and the GPU's time in its collectives, as far as the recorder has all."""
    if not durations:
        return []
    first, last = durations[0][0], durations[-1][0]
    dates, spent = [step.date for step in steps], [0.0] * (len(steps) + 1)
    for issued, seconds in durations:
        spent[bisect(dates, issued)] += seconds
    return [
        [round(step.seconds, 4), round(seconds, 4)]
        for step, seconds in zip(steps, spent[1:], strict=True)
        if step.seconds and first <= step.date and step.date + step.seconds <= last
    ]
