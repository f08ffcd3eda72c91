"""What the sections of scripts/gpu-check share: our backend, their targets and the rehearsal."""

import json
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from programs import Failed, talk_to
from tables import Standings, print_target
from turns import Case, Contest, Figures, Results

# A rehearsal runs the same code on small layers, so its figures mean nothing.
REHEARSAL = bool(os.environ.get("GLM_OFFLOAD_REHEARSAL"))
SHRINK = 64 if REHEARSAL else 1
# bf16 arithmetic stays under half of this on a row. Another function is far above it.
WRONG = 0.02


class Backend:
    """A backend_bench that times a size whenever it is asked to."""

    def __init__(self, stack: ExitStack, command: Sequence[str], wrong: float = WRONG) -> None:
        self._wrong = wrong
        self._program = stack.enter_context(talk_to(*command, "--take_turns", f"--shrink={SHRINK}"))

    def time(self, case: Case) -> Figures:
        self._program.say(case.tokens)
        row = json.loads(self._program.hear())
        # JSON has null for NaN.
        if row["error"] is None or row["error"] > self._wrong:
            raise Failed(f"its error against fp64 is {row['error']}")
        del row["device"], row["tokens"]
        return {"p50_us": row["device_us"], **row}


class Contests:
    """A section's contests by name. What they have measured survives an interrupt or a fault."""

    def __init__(self, names: Sequence[str]) -> None:
        self.by_name = {name: Contest() for name in names}
        self._failed: dict[str, str] = {}

    @contextmanager
    def until_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._failed["interrupted"] = "the remaining cases were not timed"
        except Exception as error:
            traceback.print_exc()
            self._failed[repr(error)] = "the remaining cases were not timed"

    def results(self) -> Results:
        failed = {
            f"{who} on {name}": why
            for name, contest in self.by_name.items()
            for who, why in contest.failed.items()
        }
        contests = {name: contest.results() for name, contest in self.by_name.items()}
        return {"contests": contests, "failed": failed | self._failed, "rehearsal": REHEARSAL}


def over_best(standings: Standings, name: str, peers: Sequence[str], case: Case) -> float | None:
    """Our speed-up over the best of the peers that ran, unless one of them lacks this case."""
    ran = [peer for peer in peers if peer in standings.names]
    if any(standings.get(peer, case) is None for peer in ran):
        return None
    return standings.speed_up(name, standings.best(ran, case), case)


def those_that_ran(standings: Standings, peers: Sequence[str]) -> str:
    return " and ".join(peer for peer in peers if peer in standings.names) or peers[0]


def print_errors(standings: Standings) -> None:
    for name in standings.names:
        rows = [row for (who, _), row in standings.rows.items() if who == name]
        line = f"- {name}: worst error of a row against fp64 {max(r['error'] for r in rows):.1e}"
        if "batch_invariant" in rows[0]:
            line += f", {'' if rows[0]['batch_invariant'] else 'not '}batch-invariant"
        print(line)


def print_worst(
    results: Results,
    subject: str,
    values: Mapping[Case, float | None],
    least: float = 0,
    most: float = 0,
) -> None:
    """One line for a target over several cases. One case can miss it, and only all can meet it."""
    subject = "in a rehearsal, " * results["rehearsal"] + subject
    measured = {case: value for case, value in values.items() if value is not None}
    if not measured:
        return print_target(subject, None, least, most, ".3f")
    worst = (min if least else max)(measured, key=measured.__getitem__)
    missed = measured[worst] < least if least else measured[worst] > most
    if not missed and len(measured) < len(values):
        absent = ", ".join(str(case) for case in values if case not in measured)
        return print_target(f"{subject}, at {absent}", None, least, most, ".3f")
    where = f", at worst ({worst})," * (len(values) > 1)
    print_target(subject + where, measured[worst], least, most, ".3f")
