"""Draws the README's picture: the two charts of a plan's page, as one SVG file.

python tools/picture.py
"""

import re
import tempfile
from pathlib import Path

from stageline.cli import main

ROOT = Path(__file__).parents[1]
WIDTH, MARGIN, HEADING = 1100, 16, 30


def page():
    """Of the command that the README names."""
    (command,) = re.findall(r"`stageline (plan .*) --report", (ROOT / "README.md").read_text())
    with tempfile.TemporaryDirectory() as folder:
        main([*command.split(), "--report", f"{folder}/plan.html"])
        return Path(folder, "plan.html").read_text()


def picture(html):
    """Viewers of a lone SVG may not know the style's variables, so those of the light theme are written out."""
    style = re.search(r"<style>(.*)</style>", html, re.DOTALL)[1]
    colours = dict(reversed(re.findall(r"--(\w+): (#\w+)", style)))
    style = re.sub(r"var\(--(\w+)\)", lambda found: colours[found[1]], style[style.index("svg text") :])
    charts = re.findall(r'<svg viewBox="0 0 \d+ (\d+)".*?>(.*?)</svg>', html)
    legends = re.findall(r'<div class="legend">(.*?)</div>', html)
    parts, top = [], MARGIN
    for title, legend, (height, chart) in zip(["Schedule", "Memory"], legends, charts, strict=False):
        shapes, left = [f'<text y="-12" font-weight="bold">{title}</text>'], 70
        for kind, label in re.findall(r'<i class="(\w+)"></i>(.*?)</span>', legend):
            shapes.append(f'<rect class="{kind}" x="{left}" y="-21" width="10" height="10"/>')
            shapes.append(f'<text x="{left + 14}" y="-12">{label}</text>')
            left += 36 + 6 * len(label)
        shapes.append(re.sub(r"<title>.*?</title>", "", chart))
        parts.append(f'<g transform="translate({MARGIN} {top + HEADING})">{"".join(shapes)}</g>')
        top += HEADING + int(height)
    size = f'viewBox="0 0 {WIDTH + MARGIN} {top + MARGIN}" font-family="sans-serif"'
    paper = f'<style>{style}</style><rect width="100%" height="100%" fill="{colours["paper"]}"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', paper, *parts, "</svg>\n"])


if __name__ == "__main__":
    (ROOT / "docs" / "plan.svg").write_text(picture(page()))
