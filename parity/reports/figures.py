"""The pictures of the web page, as HTML and SVG. All text from outside goes through `escape`."""

import base64
import itertools
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import FixtureSummary, TargetResult
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.reports.wording import ratio_text

# Error over allowance: blues pass and reds fail, which colour-blind readers tell apart too.
_BOUNDS = (0.5, 1, 10, 1e3)
_COLOURS = ("#dbe8f5", "#9dbfe0", "#f0a07a", "#d9553a", "#8f1a14")
_LABELS = ("under 0.5", "up to 1", "up to 10", "up to 1,000", "more, or not finite")

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 510, 24, 194
_SERIES = {FORWARD: ("output", "#1f5fa8"), BACKWARD: ("input", "#7a4fb0")}


def legend() -> str:
    entries = "".join(
        f'<i style="background:{colour}"></i>{label}' for colour, label in zip(_COLOURS, _LABELS, strict=True)
    )
    return f'<p class="soft legend">Error over allowance:{entries}. Outlined: the first.</p>'


def heat_map(result: TargetResult, subject: FixtureSummary) -> str:
    """Layers by tensors, each with its worst run."""
    worst: dict[Key, Comparison] = {}
    for item in sorted(result.comparisons, key=lambda item: item.ratio):
        worst[item.key] = item
    columns = list(dict.fromkeys(key[1:] for key in sorted(worst, key=lambda key: key.order[::2])))
    ways = [(way, sum(column[0] == way for column in columns)) for way in (FORWARD, BACKWARD)]
    spans = "".join(f'<th class="way" colspan="{span}">{way}</th>' for way, span in ways if span)
    names = "".join(f"<th><span>{escape(name)}</span></th>" for _, name in columns)
    rows = []
    for layer in sorted({key.layer for key in worst}):
        label = "embeddings" if layer < 0 else "pooler" if layer == subject.layers else f"layer {layer}"
        cells = "".join(_cell(worst.get(Key(layer, *column)), result) for column in columns)
        rows.append(f"<tr><th>{label}</th>{cells}</tr>")
    head = f"<thead><tr><th></th>{spans}</tr><tr><th></th>{names}</tr></thead>"
    return f'<div class="scroll"><table class="heat">{head}{"".join(rows)}</table></div>'


def depth_chart(result: TargetResult, subject: FixtureSummary) -> str:
    """Each layer's output and input gradient in the whole stack, beside their allowances."""
    lines: list[tuple[str, bool, dict[int, float]]] = []
    for way, (name, colour) in _SERIES.items():
        found = [
            item
            for item in result.comparisons
            if item.case == CHAIN and item.key[1:] == (way, name) and item.magnitude
        ]
        errors = {item.key.layer: item.relative_error for item in found}
        allowed = {item.key.layer: (item.allowance.rms or 0) / item.magnitude for item in found}
        for dashed, values in ((False, errors), (True, allowed)):
            logs = {
                layer: math.log10(value) for layer, value in sorted(values.items()) if 0 < value < math.inf
            }
            lines.append((colour, dashed, logs))
    exponents = [value for _, _, values in lines for value in values.values()]
    if not exponents:
        return ""
    low, high = math.floor(min(exponents)), math.floor(max(exponents)) + 1

    def x(layer: float) -> float:
        return _LEFT + (layer + 0.5) / subject.layers * (_RIGHT - _LEFT)

    def y(exponent: float) -> float:
        return _BOTTOM - (exponent - low) / (high - low) * (_BOTTOM - _TOP)

    parts = [
        _text(_LEFT, 12, "output", "start", _SERIES[FORWARD][1]),
        _text(_LEFT + 60, 12, "input gradient", "start", _SERIES[BACKWARD][1]),
    ]
    for exponent in range(low, high + 1, -(-(high - low) // 8)):
        parts.append(f'<path d="M{_LEFT} {y(exponent):.1f}H{_RIGHT}" stroke="#e6e9ef"/>')
        parts.append(_text(_LEFT - 6, y(exponent) + 4, f"1e{exponent}", "end"))
    parts += [
        _text(x(layer), _BOTTOM + 15, layer) for layer in range(0, subject.layers, -(-subject.layers // 12))
    ]
    for colour, dashed, values in lines:
        points = [(f"{x(layer):.1f}", f"{y(value):.1f}") for layer, value in values.items()]
        style = 'stroke-dasharray="4 3"' if dashed else 'stroke-width="2"'
        parts.append(
            f'<polyline points="{" ".join(map(",".join, points))}" fill="none" stroke="{colour}" {style}/>'
        )
        parts += [
            f'<circle cx="{cx}" cy="{cy}" r="{1.5 if dashed else 3}" fill="{colour}"/>' for cx, cy in points
        ]
    caption = "Root-mean-square error over the tensor's own size, in the whole stack. Dashed: the allowance."
    return _figure(
        "Error against depth", [*parts, _text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "layer")], caption
    )


def token_map(result: TargetResult, subject: FixtureSummary) -> str:
    """Where in the first bad tensor the error lies."""
    if result.picture is None or result.divergence is None:
        return ""
    key, shape = result.divergence.key, result.divergence.shape
    image = base64.b64encode(_png(np.searchsorted(_BOUNDS, result.picture).astype(np.uint8))).decode()
    size = f'x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP}"'
    parts = [
        f'<image {size} preserveAspectRatio="none" href="data:image/png;base64,{image}"/>',
        _text(_LEFT, _BOTTOM + 15, 0, "start"),
        _text(_RIGHT, _BOTTOM + 15, shape[-1] - 1, "end"),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "column" if key.is_parameter else "feature"),
        _text(0, 12, "row" if key.is_parameter else "tokens, by sequence", "start"),
    ]
    if not key.is_parameter and key.name != "pooler.output":
        parts += _sequence_marks(subject.mask.sum(axis=1), shape[0])
    return _figure(
        f"The first bad tensor: {key}", parts, "Each cell shows its worst element, in the colours above."
    )


def _sequence_marks(lengths: np.ndarray, rows: int) -> Iterator[str]:
    edges = _TOP + np.concatenate([[0], np.cumsum(lengths)]) / rows * (_BOTTOM - _TOP)
    for sequence, (top, bottom) in enumerate(itertools.pairwise(edges)):
        if top < _BOTTOM - 0.01 and bottom - top > 2:
            yield f'<path d="M{_LEFT - 8} {top:.1f}H{_RIGHT}" stroke="#1c2330" stroke-width="0.5"/>'
        if top < _BOTTOM - 0.01 and bottom - top > 9:
            yield _text(_LEFT - 6, (top + bottom) / 2 + 4, sequence, "end")


def _cell(comparison: Comparison | None, result: TargetResult) -> str:
    if comparison is None:
        return '<td class="none"></td>'
    first = comparison.key == (result.divergence and result.divergence.key)
    colour = _COLOURS[int(np.searchsorted(_BOUNDS, comparison.ratio))]
    title = escape(f"{comparison.key}: {ratio_text(comparison.ratio)}")
    return f'<td class="{"first" if first else ""}" style="background:{colour}" title="{title}"></td>'


def _text(x: float, y: float, text: object, anchor: str = "middle", colour: str = "") -> str:
    style = f' style="fill:{colour}"' if colour else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{style}>{escape(str(text))}</text>'


def _figure(title: str, parts: Sequence[str], caption: str) -> str:
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    svg += f"{''.join(parts)}</svg>"
    return f"<figure><h3>{escape(title)}</h3>{svg}<figcaption>{caption}</figcaption></figure>"


def _png(levels: np.ndarray) -> bytes:
    """An image whose pixels are indices into `_COLOURS`."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 3, 0, 0, 0),
        b"PLTE": bytes.fromhex("".join(colour[1:] for colour in _COLOURS)),
        b"IDAT": zlib.compress(np.pad(levels, ((0, 0), (1, 0))).tobytes()),  # Each row starts with filter 0.
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(kind, data) for kind, data in chunks.items())
