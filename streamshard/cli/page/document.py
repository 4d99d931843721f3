"""The HTML document."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from streamshard.cli.output import format_count, format_size
from streamshard.cli.page.plots import limit_series, render_bar_chart
from streamshard.cli.page.shard_data import ShardData
from streamshard.storage.urls import get_basename

_MAX_BAR_COUNT = 200
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: light-dark(#555, #aaa) }
body { font: 14px/1.4 system-ui, sans-serif; max-width: 1280px; margin: 0 auto; padding: 8px 24px 32px }
h1 { font-size: 22px; margin-bottom: 2px } h2 { font-size: 17px; margin-top: 28px }
h1, h3, pre, .note, .fault, .legend { overflow-wrap: anywhere }
.plots, .gallery { display: grid; gap: 16px; align-items: start }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)) }
.gallery { grid-template-columns: repeat(auto-fill, minmax(190px, 1fr)) }
figure, article { margin: 0; padding: 10px; border: 1px solid var(--line); border-radius: 6px; min-width: 0 }
figcaption, h3 { font-size: 14px; font-weight: 600; margin: 0 }
svg text { font-size: 11px; fill: var(--dim) } svg path { stroke: var(--line) }
.legend { font-size: 12px } .legend span { display: inline-block; margin-right: 6px }
.legend i { display: inline-block; width: 9px; height: 9px; margin-right: 4px }
.note, h4 { color: var(--dim); font-size: 12px; font-weight: 400; margin: 0 } h4 { margin-top: 6px }
h4 b { color: CanvasText } .fault { color: #d33; font-size: 12px; margin: 0 }
img, video { display: block; max-width: 100% } audio { width: 100% }
img.tiny { width: 128px; max-height: 128px; object-fit: contain; image-rendering: pixelated }
pre { font-size: 12px; white-space: pre-wrap; margin: 0; max-height: 12em; overflow: auto }
"""


def render_document(shards: Sequence[ShardData], class_names: Sequence[str]) -> str:
    """Return the page for `shards`. `class_names` has the name of each class number, and may be empty."""

    def format_class(number: int) -> str:
        return f"{number} ({class_names[number]})" if 0 <= number < len(class_names) else str(number)

    summaries = [shard.summary for shard in shards]
    title = escape(
        get_basename(summaries[0].url) + (f" to {get_basename(summaries[-1].url)}" if len(shards) > 1 else "")
    )
    samples, data = sum(summary.samples for summary in summaries), sum(summary.data.total() for summary in summaries)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
        f'content="{_CONTENT_SECURITY_POLICY}"><meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
        f"<p>{format_count(samples, 'sample')} in {format_count(len(shards), 'shard')}, with {format_size(data)} of "
        "data</p>"
        f'<div class="plots">{"".join(_render_plots(shards, format_class))}</div>'
        f'<h2>Samples</h2><div class="gallery">{"".join(_render_cards(shards, format_class))}</div></html>\n'
    )


def _render_plots(shards: Sequence[ShardData], format_class: Callable[[int], str]) -> Iterator[str]:
    group_size = -(-len(shards) // _MAX_BAR_COUNT)
    groups = [shards[start : start + group_size] for start in range(0, len(shards), group_size)]
    labels = [get_basename(group[0].summary.url) for group in groups]
    caption_suffix = "by shard" if group_size == 1 else f"by shard (means of {group_size:,})"

    def create_series(
        get_counter: Callable[[ShardData], Counter[Any]], name: Callable[[Any], str] = str
    ) -> dict[str, Any]:
        values_by_key: dict[Any, list[float]] = {}
        for group_index, group in enumerate(groups):
            for key, value in (item for shard in group for item in get_counter(shard).items()):
                if key not in values_by_key:
                    values_by_key[key] = [0.0] * len(groups)
                values_by_key[key][group_index] += value / len(group)
        return limit_series({name(key): values_by_key[key] for key in sorted(values_by_key)})

    yield render_bar_chart(
        f"Samples {caption_suffix}", labels, create_series(lambda shard: Counter(samples=shard.summary.samples))
    )
    yield render_bar_chart(
        f"Size {caption_suffix} and field", labels, create_series(lambda shard: shard.summary.data), format_size
    )
    yield render_bar_chart(f"Fields {caption_suffix}", labels, create_series(lambda shard: shard.summary.members))
    if any(shard.classes for shard in shards):
        yield render_bar_chart(
            f"Classes {caption_suffix}", labels, create_series(lambda shard: shard.classes, format_class)
        )
    if sizes := sum((shard.sizes for shard in shards), Counter[int]()):
        bits = range(min(sizes), max(sizes) + 1)
        spans = [f"{format_size(1 << n >> 1)} to {format_size((1 << n) - 1)}" for n in bits]
        yield render_bar_chart("Samples by size", spans, {"samples": [sizes[n] for n in bits]})


def _render_cards(shards: Sequence[ShardData], format_class: Callable[[int], str]) -> Iterator[str]:
    for shard in shards:
        for key, number, fields in shard.cards:
            yield f'<article><h3>{escape(key)}</h3><p class="note">{escape(get_basename(shard.summary.url))}</p>'
            for name, size, html in sorted(fields, key=lambda field: not field[2].startswith("<img")):
                content = f"<pre>{escape(format_class(number))}</pre>" if name == "cls" and number is not None else html
                yield f"<h4><b>{escape(name)}</b> {format_size(size)}</h4>{content}"
            yield "</article>"
