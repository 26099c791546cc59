"""Short generated sounds, for the models that take audio."""

import wave
from pathlib import Path

import numpy as np

RATE = 16_000


def sound(number: int, rate: int = RATE) -> np.ndarray:
    """A gliding tone with overtones and some noise. Each number has its own pitch and length."""
    time = np.arange(int(rate * (1.5 + 0.25 * number))) / rate
    phase = 2 * np.pi * (120 + 45 * number) * (time + 0.2 * time**2)
    voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 6))
    noise = np.random.default_rng(number).normal(size=len(time))
    return (0.25 * voice * np.sin(5 * time) ** 2 + 0.01 * noise).astype(np.float32)


def write_sounds(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((sound(number) * 2**15).astype("<i2").tobytes())
    return folder
