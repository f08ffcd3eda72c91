"""Prints results as Markdown, as docs/performance.md holds them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turns import Case, Results, fastest


def column(rows: Iterable[dict[str, Any]], name: str) -> list[float]:
    return [row[name] for row in rows]


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[str]:
    return [f"{a / b:.2f}" for a, b in zip(numerators, denominators, strict=True)]


def number(value: float | None, pattern: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, pattern or (",.0f" if value >= 100 else ".1f"))


def quotient(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a / b


def print_table(title: str, columns: Mapping[str, Sequence[object]]) -> None:
    first = next(iter(columns.values()))
    rule = ("---|" if isinstance(first[0], str) else "---:|") + "---:|" * (len(columns) - 1)
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{rule}")
    for row in zip(*columns.values(), strict=True):
        cells = (number(v) if v is None or isinstance(v, float) else str(v) for v in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def print_target(
    subject: str, value: float | None, least: float = 0, most: float = 0, pattern: str = ".2f"
) -> None:
    """Give one of the two bounds."""
    bound = f"at least {least:{pattern}}" if least else f"at most {most:{pattern}}"
    if value is None:
        print(f"- not measured: {subject} ({bound})")
    else:
        met = value >= least if least else value <= most
        print(f"- {'met' if met else 'MISSED'}: {subject} is {value:{pattern}} ({bound})")


class Standings:
    """Looks up the figures of a contest."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.rows = {
            (row["contender"], Case(**{key: row[key] for key in Case._fields if key in row})): row
            for row in results["rows"]
        }
        self.names = list(dict.fromkeys(name for name, _ in self.rows))
        self.cases = list(dict.fromkeys(case for _, case in self.rows))

    def get(self, name: str, case: Case, figure: str = "p50_us") -> float | None:
        value: float | None = self.rows.get((name, case), {}).get(figure)
        return value

    def best(self, names: Iterable[str], case: Case) -> str:
        """The fastest of those that ran, or no name."""
        ran = {name: self.rows[name, case] for name in names if (name, case) in self.rows}
        return fastest(ran, case) if ran else ""

    def speed_up(self, name: str, other: str, case: Case) -> float | None:
        """In median time for a lone caller, and in calls a second for several."""
        if case.callers == 1:
            return quotient(self.get(other, case), self.get(name, case))
        rate = "calls_per_second"
        return quotient(self.get(name, case, rate), self.get(other, case, rate))

    def print_calls(self, pairs: Sequence[tuple[str, str]]) -> None:
        """The tables for calls over a wire, with the speed-up of each pair's first."""
        lone = [case for case in self.cases if case.callers == 1]
        crowds = [case for case in self.cases if case.callers > 1]
        self._print_figure("One caller, median µs a call:", lone, "p50_us", pairs)
        self._print_figure("Several callers, calls a second:", crowds, "calls_per_second", pairs)
        self._print_figure("Several callers, median µs a call:", crowds, "p50_us")
        self._print_figure("p99 in µs, or the slowest of under 100 calls:", self.cases, "p99_us")

    def _print_figure(
        self, title: str, cases: Sequence[Case], figure: str, pairs: Sequence[tuple[str, str]] = ()
    ) -> None:
        if not cases:
            return
        pairs = [pair for pair in pairs if set(pair) <= set(self.names)]
        columns: dict[str, Sequence[object]] = {
            "": self.names + [f"**Speed-up:** {name} over {other}" for name, other in pairs]
        }
        for case in cases:
            columns[str(case)] = [number(self.get(name, case, figure)) for name in self.names] + [
                number(self.speed_up(*pair, case), ".2f") for pair in pairs
            ]
        print_table(title, columns)

    def print_notes(self) -> None:
        """Which form was the fastest, where they differ, and who is absent."""
        print()
        for name in self.names:
            wins: dict[str, list[str]] = {}
            for (contender, case), row in self.rows.items():
                if contender == name and row["form"]:
                    wins.setdefault(row["form"], []).append(str(case))
            forms = [f"{form} ({', '.join(cases)})" for form, cases in wins.items()]
            if forms:
                print(f"- {name}, at its fastest: {'; '.join(forms if len(wins) > 1 else wins)}")
        for outcome in ("skipped", "failed"):
            for name, reason in self.results[outcome].items():
                print(f"- {outcome.upper()}: {name}: {' '.join(reason.split())}")
