"""One bar for each of the table's speeds: kvd's as a multiple of the other's."""

import math
from collections.abc import Sequence
from xml.etree import ElementTree

from scripts.bench_peers.page import ratio
from scripts.bench_peers.targets import Row

_WIDTH, _LEFT, _BARS, _TOP, _LINE = 940, 480, 340, 64, 24
_INK, _GRID = "#24292f", "#d0d7de"
_MET, _MISSED, _UNJUDGED = "#2f6fbf", "#d1642a", "#9aa5b1"


def svg(table: Sequence[Row]) -> str:
    speeds = [(row, row.result) for row in table if row.result and row.result.unit == "GB/s"]
    longest = max([2, *(result.ratio for _, result in speeds)])
    step = math.ceil(longest / 8)
    scale = _BARS / longest
    bottom = _TOP + _LINE * len(speeds)
    size = {"width": str(_WIDTH), "height": str(bottom + 32)}
    root = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", fill=_INK)
    root.set("viewBox", f"0 0 {size['width']} {size['height']}")
    root.set("style", "font: 13px sans-serif")

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        values = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{value:.5g}"
            for name, value in attributes.items()
        }
        ElementTree.SubElement(root, tag, values).text = text

    add("rect", fill="white", **size)
    add("text", "kvd's speed, as a multiple of the other's", x=16, y=26, font_weight="bold")
    add("text", "A black mark is the target. Grey bars have none.", x=16, y=45)
    for multiple in sorted({1, *range(0, int(longest) + 1, step)}):
        x = _LEFT + multiple * scale
        add("line", x1=x, x2=x, y1=_TOP - 4, y2=bottom, stroke=_GRID)
        add("text", f"{multiple}x", x=x, y=bottom + 18, text_anchor="middle")
    for number, (row, result) in enumerate(speeds):
        y = _TOP + number * _LINE
        length, mark = result.ratio * scale, row.target.at_least * scale
        colour = _UNJUDGED if not row.judged else _MET if row.met else _MISSED
        add("text", result.name, x=16, y=y + 13)
        add("text", result.baseline_name, x=_LEFT - 10, y=y + 13, text_anchor="end")
        add("rect", x=_LEFT, y=y + 1, width=length, height=16, fill=colour)
        if row.judged:
            add("rect", x=_LEFT + mark - 1, y=y - 1, width=2, height=20)
        label = ratio(result.ratio, row.target) + ("" if row.met else ", missed")
        add("text", label, x=_LEFT + max(length, mark) + 8, y=y + 13)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
