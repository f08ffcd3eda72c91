"""The README's chart: bars for a few cases, in colours that read on light and dark pages."""

from html import escape

from service import GRPCIO
from tables import Standings, number
from turns import Case, Results

from wire import CROWD, OURS, OURS_SHARED, PLAIN, TRITON, TRITON_SHARED

TEXT, PEER_BAR, OUR_BAR = "#777f89", "#9aa3ad", "#2f81f7"
LABELS = {
    GRPCIO: GRPCIO,
    PLAIN: "Plain C++ gRPC",
    TRITON: "Triton, TCP",
    OURS: "glm-offload, TCP",
    TRITON_SHARED: TRITON_SHARED,
    OURS_SHARED: "glm-offload, shared memory",
}
CASES = [Case(1), Case(64), Case(4096), CROWD]
# Wide enough for DejaVu Sans, which Linux falls back to.
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, TOP, ROW_HEIGHT = 220, 180, 95, 70, 24


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def emphasis(name: str) -> str:
    return f' fill="{OUR_BAR}" font-weight="600"' * (name in (OURS, OURS_SHARED))


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} µs"
    return f"{number(microseconds / 1000)} ms"


def panel(standings: Standings, names: list[str], case: Case, x: float) -> list[str]:
    lone = case.callers == 1
    figure = "p50_us" if lone else "calls_per_second"
    values = [standings.get(name, case, figure) or 0 for name in names]
    hint = "median, lower is better" if lone else "calls/s, higher is better"
    parts = [
        text(x, TOP - 26, str(case), ' font-weight="600"'),
        text(x, TOP - 11, hint, ' font-size="11"'),
    ]
    for row, (name, value) in enumerate(zip(names, values, strict=True)):
        if value:
            y, width = TOP + row * ROW_HEIGHT, max(1, BAR_WIDTH * value / max(values))
            fill = OUR_BAR if emphasis(name) else PEER_BAR
            parts += [
                f'<rect x="{x}" y="{y}" width="{width:.1f}" height="16" rx="2" fill="{fill}"/>',
                text(x + width + 5, y + 13, (duration if lone else number)(value), emphasis(name)),
            ]
    return parts


def draw(results: Results) -> str:
    """From the results of the service section or of the wire section."""
    standings = Standings(results)
    names = [name for name in LABELS if name in standings.names]
    cases = [case for case in CASES if case in standings.cases]
    model = results["model"].upper()
    title = f"A round trip of {model} activations over loopback, without the compute"
    if "device" in results:
        title = f"One {model} layer over loopback, on {results['device']}"
    parts = [text(0, 15, title, ' font-size="15" font-weight="600"')]
    for row, name in enumerate(names):
        parts.append(text(0, TOP + row * ROW_HEIGHT + 13, LABELS[name], emphasis(name)))
    for index, case in enumerate(cases):
        parts += panel(standings, names, case, LABEL_WIDTH + index * PANEL_WIDTH)
    width, height = LABEL_WIDTH + PANEL_WIDTH * max(3, len(cases)), TOP + ROW_HEIGHT * len(names)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" role="img" fill="{TEXT}" font-size="13"'
            ' font-family="Helvetica, Arial, sans-serif">',
            f"<title>{escape(title)}</title>",
            *parts,
            "</svg>\n",
        ]
    )
