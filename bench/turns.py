"""Contenders take turns at each case, because a shared machine's speed drifts."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from subprocess import TimeoutExpired
from typing import Any, NamedTuple

from programs import Failed, Missing


class Case(NamedTuple):
    tokens: int
    callers: int = 1
    # Whether the rows favour some experts.
    skewed: bool = False
    # Whether a caller sleeps between its calls.
    pauses: bool = False

    def __str__(self) -> str:
        tokens = f"{self.tokens} token{'s' * (self.tokens > 1)}{', skewed' * self.skewed}"
        tokens += ", with pauses" * self.pauses
        return tokens if self.callers == 1 else f"{self.callers} callers of {tokens}"


# p50_us and, for calls over a wire, p99_us and calls_per_second.
Figures = dict[str, float]
# It gives no figures for a case that it sits out.
Timer = Callable[[Case], Figures]
# The ways to set one contender up, by name. It is judged by the fastest.
Forms = Mapping[str, Timer]
# What a section measured, as it is written to JSON.
Results = dict[str, Any]


@dataclass
class Options:
    device: str
    models: list[str]
    tokens: list[int] | None
    callers: list[int] | None
    only: str
    pauses: bool
    turns: int
    seconds: float | None
    triton: Path | None
    other_build: Path | None
    ggml: Path | None
    kt_kernel: Path | None
    isa: str
    formats: list[str] | None
    routings: list[str]
    longest_call: float
    memory_gb: float

    def cases(self, defaults: Sequence[Case]) -> list[Case]:
        if self.tokens is None and self.callers is None:
            return list(defaults)
        sizes = itertools.product(self.callers or [1], self.tokens or [1])
        return [Case(tokens, callers, pauses=self.pauses) for callers, tokens in sizes]


@dataclass
class Contest:
    contenders: dict[str, Forms] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def enter(self, starters: Mapping[str, Callable[[], Forms]], only: str) -> None:
        """Starts the contenders whose names match `only`."""
        for name, start in starters.items():
            try:
                if re.search(only, name):
                    self.contenders[name] = start()
            except Missing as error:
                self.skipped[name] = str(error)
            except Failed as error:
                self.failed[name] = str(error)

    def run(self, case: Case, turns: int) -> None:
        """Every form gets a first turn, and a contender's fastest gets the others."""
        print(f"Timing {case}", file=sys.stderr)
        chosen: dict[str, str] = {}
        history: dict[str, list[Figures]] = {}
        for name, forms in self.contenders.items():
            if tried := self._time(name, forms, case):
                chosen[name] = fastest(tried, case)
                history[name] = [tried[chosen[name]]]
        for _ in range(1, turns):
            for name, form in chosen.items():
                history[name] += self._time(name, [form], case).values()
        for name, runs in history.items():
            medians = {figure: median(run[figure] for run in runs) for figure in runs[0]}
            row = {"contender": name, "form": chosen[name], **case._asdict(), **medians}
            self.rows.append(row | {"turns": runs})

    def _time(self, name: str, forms: Iterable[str], case: Case) -> dict[str, Figures]:
        figures = {}
        for form in forms:
            try:
                if result := self.contenders[name][form](case):
                    figures[form] = result
            except (Failed, TimeoutExpired) as error:
                self.failed[f"{name} ({form})" if form else name] = f"at {case}, {error}"
        return figures

    def results(self) -> Results:
        return {"rows": self.rows, "skipped": self.skipped, "failed": self.failed}


def fastest(tried: Mapping[str, Figures], case: Case) -> str:
    if case.callers > 1:
        return max(tried, key=lambda name: tried[name]["calls_per_second"])
    return min(tried, key=lambda name: tried[name]["p50_us"])
