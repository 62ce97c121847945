"""Results on disk, and as Markdown tables and a chart."""

import platform
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.harness import Result, Share

_END_OF_FIGURES = "<!-- end of figures -->"


@dataclass(frozen=True)
class Report:
    """One run of one section."""

    title: str
    conditions: str
    results: list[Result]
    notes: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        # Sections may hand over numpy's numbers.
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self, enc_hook=float)))

    @staticmethod
    def load(path: Path) -> "Report":
        return msgspec.json.decode(path.read_bytes(), type=Report)


def processor() -> str:
    information = Path("/proc/cpuinfo")
    text = information.read_text() if information.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def markdown(report: Report) -> str:
    titles = ["Work", "Ours", "Beside", "Comparison (range)", "Target"]
    if any(result.share for result in report.results):
        titles += ["Of the limit", "Slower peers"]
    head = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    notes = " ".join([f"Measured on {report.conditions}.", *report.notes])
    table = "\n".join([*head, *map(table_row, report.results)])
    return f"### {report.title}\n\n{notes}\n\n{table}\n"


def table_row(result: Result) -> str:
    ours = f"{_number(statistics.median(result.ours))} {result.unit}".rstrip()
    low, high = min(result.figures), max(result.figures)
    spread = f" ({_number(low)} to {_number(high)})" if len(result.ours) > 1 else ""
    suffix = "x" if result.peer and result.comparison == "ratio" else f" {result.unit}".rstrip()
    peer = f"{result.peer_name}: {_number(statistics.median(result.peer))}" if result.peer else ""
    if result.peer and result.comparison != "none":
        cells = [ours, peer, f"**{_number(result.figure)}{suffix}**{spread}"]
    else:
        cells = [ours + spread, peer, ""]
    bounds = (("≥", result.at_least), ("≤", result.at_most))
    target = ", ".join(f"{sign} {bound:g}{suffix}" for sign, bound in bounds if bound is not None)
    cells.append(target and _verdict(target, result.met))
    if result.share:
        slower = sorted(result.slower_peers.items(), key=lambda peer: -peer[1])
        cells += _share(result.share), "; ".join(f"{n}: {_number(rate)}" for n, rate in slower)
    return f"| {' | '.join([result.work, *cells])} |"


def _verdict(target: str, met: bool) -> str:
    return f"{target}: met" if met else f"{target}: **missed**"


def _share(share: Share) -> str:
    figure = statistics.median(share.samples)
    text = f"{figure:.0%} of {share.limit}"
    if share.at_least is None:
        return text
    return f"{text} ({_verdict(f'≥ {share.at_least:.0%}', figure >= share.at_least)})"


def draw_chart(report: Report, path: Path) -> bool:
    """Our speed as a multiple of each peer's. False if there is nothing to draw."""
    results = [result for result in report.results if result.charted]
    if not results:
        return False
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        axes.barh(row, result.figure, height=0.65, color="#3b7dd8" if result.met else "#d9822b")
        axes.hlines(row, min(result.figures), max(result.figures), color="#222", linewidth=1)
        axes.text(max(result.figures) + 0.05, row, f"{result.figure:.2f}x", va="center")
    axes.set_yticks(range(len(results)), [f"{r.work} / {r.peer_name}" for r in results], size=9)
    axes.axvline(1, color="#222", linestyle="--", linewidth=1)
    axes.set_xlabel("Times the peer's speed: median and range of the rounds")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "wasmllm"}):
        figure.savefig(path, metadata={"Date": None})
    return True


def update_page(page: Path, section: str, report: Report) -> None:
    """Replace what the page has under one section's marker, and that section's chart."""
    marker, chart = f"<!-- figures: {section} -->\n", page.with_name(f"{page.stem}-{section}.svg")
    figures = markdown(report)
    if draw_chart(report, chart):
        figures += f"\n![Speed as a multiple of each peer's]({chart.name})\n"
    text = page.read_text("utf-8")
    if marker not in text:
        text = text.replace(_END_OF_FIGURES, marker + _END_OF_FIGURES)
    before, _, rest = text.partition(marker)
    page.write_text(f"{before}{marker}{figures}\n{rest[rest.index('<!-- ') :]}", "utf-8")


def _number(value: float) -> str:
    if 0.99 < value < 1:
        return f"{value:.4f}"
    if abs(value) >= 99.95 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:#.3g}"
