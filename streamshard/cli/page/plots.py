"""Bar charts as SVG."""

from collections.abc import Callable, Mapping, Sequence
from html import escape

_COLORS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#009988", "#332288"]
_COLORS += ["#999933", "#882255", "#bbbbbb"]
_WIDTH, _HEIGHT, _LEFT, _TOP = 460, 130, 58, 8


def limit_series(series: Mapping[str, Sequence[float]]) -> dict[str, Sequence[float]]:
    """Return `series` reduced to one for each color, with the smallest ones summed."""
    if len(series) <= len(_COLORS):
        return dict(series)
    largest_names = set(sorted(series, key=lambda name: -sum(series[name]))[: len(_COLORS) - 1])
    others = [values for name, values in series.items() if name not in largest_names]
    largest = {name: values for name, values in series.items() if name in largest_names}
    return {**largest, f"{len(others):,} others": [sum(column) for column in zip(*others)]}


def render_bar_chart(
    title: str,
    labels: Sequence[str],
    series: Mapping[str, Sequence[float]],
    format_value: Callable[[float], str] = "{:,.0f}".format,
) -> str:
    """Return a figure called `title` with a stacked bar of `series` for each of `labels`.

    `format_value` converts a value to text.
    """
    max_total = max(map(sum, zip(*series.values())), default=0) or 1
    bar_width = (_WIDTH - _LEFT) / len(labels)
    parts = []
    for fraction in (0, 1):
        y = _TOP + _HEIGHT * (1 - fraction)
        parts.append(f'<path d="M{_LEFT} {y}H{_WIDTH}"/><text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">')
        parts.append(f"{escape(format_value(max_total * fraction))}</text>")
    for number, label in enumerate(labels):
        stack_height = 0.0
        for (name, values), color in zip(series.items(), _COLORS):
            if height := _HEIGHT * values[number] / max_total:
                stack_height += height
                parts.append(
                    f'<rect x="{_LEFT + (number + 0.08) * bar_width:.1f}" y="{_TOP + _HEIGHT - stack_height:.1f}" '
                    f'width="{0.84 * bar_width:.1f}" height="{height:.1f}" fill="{color}">'
                    f"<title>{escape(f'{label}, {name}: {format_value(values[number])}')}</title></rect>"
                )
    for label, x, anchor in ((labels[0], _LEFT, "start"), (labels[-1], _WIDTH, "end"))[: len(labels)]:
        parts.append(f'<text x="{x}" y="{_TOP + _HEIGHT + 16}" text-anchor="{anchor}">{escape(label[-30:])}</text>')
    legend_entries = (
        f'<span><i style="background:{color}"></i>{escape(name[:40])}</span>' for name, color in zip(series, _COLORS)
    )
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg role="img" viewBox="0 0 {_WIDTH} {_TOP + _HEIGHT + 22}">'
        f'{"".join(parts)}</svg><div class="legend">{" ".join(legend_entries)}</div></figure>'
    )
