"""What cpu.py measures, and its bar chart."""

from dataclasses import dataclass
from html import escape

_EXACT = 80  # dB, which only fp32 reaches


@dataclass(frozen=True)
class Result:
    ms: float
    decibels: float  # the worst output's variance over its squared difference from ONNX Runtime's in fp32


def speedup(engines):
    ours, *peers = (result.ms for result in engines.values())
    return min(peers) / ours


def chart(results):
    """`results` has each model's `Result`s by engine, ours first. The fastest peer's bar has a length of 1."""
    colours, left, unit, bar = ("#1f6feb", "#57606a", "#8b949e", "#c9d1d9"), 170, 150, 12
    parts, top = [], 36
    for number, (engine, colour) in enumerate(zip(next(iter(results.values())), colours, strict=False)):
        x = 10 + 150 * number
        parts += [f'<path d="M{x} 10h12v12h-12z" fill="{colour}"/>', f'<text x="{x + 17}" y="21">{engine}</text>']
    for name, engines in results.items():
        parts.append(f'<text x="{left - 10}" y="{top + 22}" text-anchor="end">{escape(name)}</text>')
        for (engine, result), colour in zip(engines.items(), colours, strict=False):
            speed = speedup(engines) * engines["convchain"].ms / result.ms
            label = f"{result.ms:.3g} ms" + (f", {result.decibels:.0f} dB" if result.decibels < _EXACT else "")
            label += f", {speed:.1f} times as fast" if engine == "convchain" else ""
            parts.append(f'<path d="M{left} {top}h{speed * unit:.0f}v{bar - 1}H{left}z" fill="{colour}"/>')
            parts.append(f'<text x="{left + speed * unit + 5:.0f}" y="{top + 10}" font-size="11">{label}</text>')
            top += bar
        top += bar
    width = left + unit * max(map(speedup, results.values())) + 210
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{top}" font-family="sans-serif"'
    return "\n".join(
        [f'<svg {frame} font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )
