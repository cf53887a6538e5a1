"""The chart of docs/performance.md: a panel of bars for each work, as SVG."""

_PANELS = (
    ("Store 1 GiB", "checkpoint", "store"),
    ("Restore 1 GiB", "checkpoint", "restore"),
    ("Store 5,000 files of 4 KiB", "small", "small"),
    ("Store the next bf16 save and Adam at 50 MB/s", "link", "bf16 later"),
)
_WIDTH, _HEIGHT, _LABEL, _LONGEST_BAR, _STEP = 380, 160, 76, 240, 22


def draw(results):
    shapes = [_text(16, 26, "Seconds for the whole process; shorter is better")]
    for place, (title, row, work) in enumerate(_PANELS):
        tools = (results.get(row) or {}).get("works", {}).get(work, {})
        seconds = {name: figures["seconds"] for name, figures in tools.items()}
        shapes += _panel(place % 2 * _WIDTH, 56 + place // 2 * _HEIGHT, title, seconds)
    size = f'width="{2 * _WIDTH}" height="{2 * _HEIGHT + 30}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
            'font-size="13">',
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def number(value):
    """To three digits, and never with an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2):.3g}"


def _panel(left, top, title, seconds):
    yield _text(left + 16, top, title, ' font-weight="bold"')
    for place, name in enumerate(sorted(seconds, key=seconds.get)):
        y, length = top + 12 + place * _STEP, _LONGEST_BAR * seconds[name] / max(seconds.values())
        colour = "#1f6feb" if name == "syncd" else "#b6bec7"
        yield _text(left + _LABEL - 8, y + 12, name, ' text-anchor="end"')
        size = f'width="{length:.1f}" height="16"'
        yield f'<rect x="{left + _LABEL}" y="{y}" {size} fill="{colour}"/>'
        yield _text(round(left + _LABEL + length + 6), y + 12, number(seconds[name]))


def _text(x, y, words, style=""):
    return f'<text x="{x}" y="{y}" fill="#1f2328"{style}>{words}</text>'
