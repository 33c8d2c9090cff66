"""Boxes and their captions, drawn on a photo."""

import colorsys
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from tilework.cli.findings import Finding
from tilework.cli.output import printable

_GOLDEN = 0.618034
_LONGEST_LABEL = 60


def colour_of(number: int, saturation: float = 0.8) -> tuple[int, ...]:
    """Classes with neighbouring numbers get hues that are far apart."""
    return tuple(map(round, colorsys.hsv_to_rgb(number * _GOLDEN % 1, saturation, 255)))


def draw_boxes(photo: Image.Image, findings: Sequence[Finding]) -> None:
    """The best is drawn last, so that nothing hides it."""
    pen, line = ImageDraw.Draw(photo), max(round(max(photo.size) / 300), 1)
    font = ImageFont.load_default(max(8 * line, 11))
    for finding in reversed(findings):
        colour, (left, top, right, bottom) = colour_of(finding["index"], 0.6), finding["pixels"]
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        caption = f"{printable(finding['label'][:_LONGEST_LABEL])} {finding['score']:.2f}"
        width, height = (side + 2 * line for side in pen.textbbox((0, 0), caption, font)[2:])
        x, y = max(min(left, photo.width - width), 0), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + line, y), caption, "black", font)
