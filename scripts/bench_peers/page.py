"""The benchmark's section of the performance page."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kvd.bench.report import Result
from scripts.bench_peers.errors import BenchFailed
from scripts.bench_peers.targets import Row, Target, rows

_BEGIN, _END = "<!-- bench -->", "<!-- /bench -->"
_COLUMNS = ["Work", "kvd", "Beside", "Ratio"]
_PEER_PARTS = ("stores", "pulls", "handoff", "offloading")
_SET_UPS = Path(__file__).with_name("set-ups.md")


def section(results: Mapping[str, Sequence[Result]], setting: str) -> str:
    table = rows(results)
    judged = [row for row in table if row.judged]
    missed = sum(not row.met for row in judged if row.result)
    unmeasured = sum(not row.result for row in judged)
    summary = f"Our own targets met: {len(judged) - missed - unmeasured} of {len(judged)}."
    summary += f" **Missed: {missed}.**" if missed else ""
    summary += f" **Not measured: {unmeasured}.**" if unmeasured else ""
    paragraphs = [
        "![kvd's speed as a multiple of each peer's](performance.svg)",
        setting,
        " ".join([*_losses(results), summary, "A ratio is kvd's figure divided by the other."]),
        _table([*_COLUMNS, "Target"], map(_cells, table)),
        _SET_UPS.read_text().strip(),
    ]
    shown = {row.result for row in table}
    if others := [result for part in results.values() for result in part if result not in shown]:
        paragraphs += ["Other figures of the same run:", _table(_COLUMNS, map(_figures, others))]
    return "\n\n".join(paragraphs)


def with_section(page: Path, text: str) -> str:
    """The page with `text` between its markers. One that does not exist has nothing else."""
    old = page.read_text() if page.exists() else f"{_BEGIN}\n{_END}\n"
    before, _, rest = old.partition(_BEGIN)
    _, end, after = rest.partition(_END)
    if not end:
        raise BenchFailed(f"{page} has no place for the table; add {_BEGIN}, and then {_END}")
    return f"{before}{_BEGIN}\n{text}\n{_END}{after}"


def ratio(value: float, target: Target) -> str:
    """Two decimals, or more where two would round a miss onto its target."""
    misleads = target.allows(round(value, 2)) and not target.allows(value)
    return f"{value:.{4 if misleads else 2}f}x"


def _losses(results: Mapping[str, Sequence[Result]]) -> list[str]:
    """A sentence for each result in which a peer is faster, whether or not it has a target."""
    return [
        f'**kvd is slower in "{result.name}" than {result.baseline_name}.**'
        for part in _PEER_PARTS
        for result in results.get(part, ())
        if (result.ratio < 1 if result.unit in ("GB/s", "%") else result.ratio > 1)
    ]


def _cells(row: Row) -> list[str]:
    target = row.target
    bound = f"≥{target.at_least:g}x" if target.at_least else f"≤{target.at_most:g}x"
    if not row.judged:
        bound = "none"
    if not row.result:
        name, beside = (pattern.replace("*", "...") for pattern in target[1:3])
        return [name, "", beside, "", f"{bound}, **not measured**"]
    verdict = bound if row.met else f"{bound}, **missed**"
    return [*_figures(row.result)[:-1], ratio(row.result.ratio, target), verdict]


def _figures(result: Result) -> list[str]:
    own, other = (
        f"{value:,.0f} {result.unit}" if value >= 100 else f"{value:.3g} {result.unit}"
        for value in (result.value, result.baseline)
    )
    return [result.name, own, f"{result.baseline_name}: {other}", f"{result.ratio:.2f}x"]


def _table(columns: list[str], cells: Iterable[list[str]]) -> str:
    header, *body = (f"| {' | '.join(line)} |" for line in [columns, *cells])
    return "\n".join([header, "|---" * len(columns) + "|", *body])
