"""The bundled images for calibration, each with a question and a true answer."""

from collections.abc import Callable
from functools import partial
from itertools import chain, cycle
from typing import Any

from qconvert.calibration import drawings
from qconvert.calibration.data.images import Picture
from qconvert.calibration.data.rows import Row, image_row

# Seven sizes for five kinds, so that each kind meets several. None is that of the probes.
_SIZES = ((256, 256), (336, 224), (168, 280), (392, 392), (448, 168), (112, 112), (280, 364))
_NUMBERS = {1: "one", 2: "two", 3: "three", 4: "four"}

# How to draw it at a size, the question and the answer.
_Scene = tuple[Callable[[drawings.Size], Any], str, str]


def _flat(colour: str) -> _Scene:
    answer = f"The whole image is plain {colour}, with no objects, text or pattern in it."
    return partial(drawings.flat, colour=colour), "What does this image show?", answer


def _gradient(start: str, end: str, direction: str) -> _Scene:
    here, there = {
        "down": ("at the top", "at the bottom"),
        "right": ("on the left", "on the right"),
        "outward": ("in the middle", "in the corners"),
    }[direction]
    draw = partial(drawings.gradient, start=start, end=end, direction=direction)
    answer = f"They fade smoothly from {start} {here} to {end} {there}."
    return draw, "How do the colors change across this picture?", answer


def _shapes(count: int, colour: str, shape: str, background: str) -> _Scene:
    draw = partial(drawings.shapes, shape=shape, count=count, colour=colour, background=background)
    things = f"{_NUMBERS[count]} {colour} {shape}{'s' if count > 1 else ''}"
    return draw, "Count and describe the shapes.", f"I see {things} on a {background} background."


def _lettering(text: str, colour: str, background: str) -> _Scene:
    draw = partial(drawings.lettering, text=text, colour=colour, background=background)
    return draw, "Transcribe the text.", f"In {colour} on {background}, it reads:\n{text}"


def _noise(mode: str, grain: int) -> _Scene:
    look = f"{'gray' if mode == 'L' else 'colored'} {'specks' if grain == 1 else 'blobs'}"
    draw = partial(drawings.noise, mode=mode, grain=grain)
    return draw, "Is there anything to recognize here?", f"No, it is only noise: random {look}."


def calibration_image_rows(count: int) -> list[Row]:
    """At most 30. One of each kind in turn, so that any number of them is varied."""
    flats = [_flat(colour) for colour in ("white", "black", "orange", "cyan", "magenta", "gray")]
    shapes = [
        _shapes(3, "red", "triangle", "white"),
        _shapes(1, "yellow", "circle", "navy"),
        _shapes(2, "green", "square", "pink"),
        _shapes(4, "white", "hexagon", "black"),
        _shapes(2, "purple", "circle", "beige"),
        _shapes(1, "blue", "square", "silver"),
    ]
    texts = [
        _lettering(
            "Invoice 2041\n3 x cable  14.70\n1 x lamp  32.00\nTotal  46.70", "black", "white"
        ),
        _lettering("EXIT 12", "white", "green"),
        _lettering("def area(r):\n    return pi * r ** 2", "lime", "black"),
        _lettering("Closed on Mondays.\nPlease ring the bell\nfor deliveries.", "navy", "ivory"),
        _lettering("7 x 8 = 56", "white", "maroon"),
        _lettering("Platform 4\nLeaves at 09:35", "black", "gold"),
    ]
    gradients = [
        _gradient("blue", "yellow", "down"),
        _gradient("black", "white", "right"),
        _gradient("white", "purple", "outward"),
        _gradient("red", "green", "right"),
        _gradient("navy", "orange", "down"),
        _gradient("yellow", "black", "outward"),
    ]
    noises = [_noise(mode, grain) for grain in (1, 16, 6) for mode in ("RGB", "L")]
    scenes = chain.from_iterable(zip(flats, shapes, texts, noises, gradients, strict=True))
    return [
        image_row(Picture(f"bundled image {number}", partial(draw, size)), question, answer)
        for number, (draw, question, answer), size in zip(
            range(1, count + 1), scenes, cycle(_SIZES)
        )
    ]
