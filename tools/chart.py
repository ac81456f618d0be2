"""Draws docs/speed.svg from the table of training steps in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, LENGTH, BAR, GAP = 170, 420, 18, 16


def table():
    """The contenders' names, and for each size their GFLOP/s."""
    section = (DOCS / "performance.md").read_text().partition("## A training step")[2]
    lines = re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return heading[1:6], {row[0].split(":")[0]: [int(cell.split()[0]) for cell in row[1:6]] for row in rows}


def chart():
    (names, rates), parts, y = table(), [], 34
    scale = LENGTH / max(map(max, rates.values()))
    for size, each in rates.items():
        parts.append(f'<text x="10" y="{y + 13}" font-weight="bold">{escape(size)}</text>')
        for name, rate in zip(names, each, strict=True):
            colour = "#0b6bcb" if name == names[0] else "#a9b1ba"
            parts.append(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{rate * scale:.0f}" height="{BAR - 3}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + rate * scale + 6:.0f}" y="{y + 13}">{rate}</text>')
            y += BAR
        y += GAP
    frame = f'width="{LEFT + LENGTH + 50}" height="{y}" font-family="sans-serif" font-size="13" fill="#1c2430"'
    title = '<text x="10" y="20" font-weight="bold">A BERT training step on two cores, in GFLOP/s</text>'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', paper, title, *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
