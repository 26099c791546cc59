"""Images drawn by code, the same on every run. Colours are CSS names."""

import random

from PIL import Image, ImageDraw, ImageFont, ImageOps

Size = tuple[int, int]

_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6}


def flat(size: Size, colour: str) -> Image.Image:
    return Image.new("RGB", size, colour)


def gradient(size: Size, start: str, end: str, direction: str) -> Image.Image:
    """`direction` is down, right or outward."""
    ramp = Image.radial_gradient("L") if direction == "outward" else Image.linear_gradient("L")
    ramp = ramp.rotate(90) if direction == "right" else ramp
    return ImageOps.colorize(ramp.resize(size), start, end)


def shapes(size: Size, shape: str, count: int, colour: str, background: str) -> Image.Image:
    """Circles, triangles, squares or hexagons, side by side."""
    image = flat(size, background)
    draw = ImageDraw.Draw(image)
    width, height = size
    radius = 0.35 * min(width / count, height)
    for number in range(count):
        centre = (width * (number + 0.5) / count, height / 2)
        if shape == "circle":
            draw.circle(centre, radius, fill=colour)
        else:
            draw.regular_polygon((*centre, radius), _CORNERS[shape], fill=colour)
    return image


def lettering(size: Size, text: str, colour: str, background: str) -> Image.Image:
    """In the font that is built into Pillow, as large as fits."""
    image = flat(size, background)
    draw = ImageDraw.Draw(image)
    _, _, width, height = draw.textbbox((0, 0), text, ImageFont.load_default(100))
    font = ImageFont.load_default(80 * min(size[0] / width, size[1] / height))
    draw.text((size[0] / 2, size[1] / 2), text, colour, font, anchor="mm")
    return image


def noise(size: Size, mode: str, grain: int) -> Image.Image:
    """Random pixels in mode L or RGB, enlarged `grain` times into smooth blobs."""
    width, height = size[0] // grain, size[1] // grain
    values = random.Random(f"{size} {mode} {grain}").randbytes(width * height * len(mode))
    return Image.frombytes(mode, (width, height), values).resize(size).convert("RGB")
