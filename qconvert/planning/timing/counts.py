"""What a piece of work asks of a machine, and how long a nominal one would take for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Counts:
    """`flops_16` are those of products in 16 bits, and `operations` those that a device is sent.

    The rest are bytes: `touched` in the device's memory by all but large products, `moved` to or
    from that memory, and read from or written to the `disk`.
    """

    flops_16: float = 0
    flops_32: float = 0
    operations: float = 0
    touched: float = 0
    moved: float = 0
    disk: float = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(x + vars(other)[key] for key, x in vars(self).items()))

    def __mul__(self, times: float) -> "Counts":
        return Counts(*(x * times for x in vars(self).values()))


@dataclass(frozen=True)
class Device:
    """`speeds` are counts in a second. The others are the sizes that the runtime takes on it."""

    speeds: Counts
    batch_bytes: int
    resident_bytes: int
    wave_bytes: int
    expert_tokens: int

    def seconds(self, counts: Counts) -> float:
        return sum(x / vars(self.speeds)[key] for key, x in vars(counts).items())


# The estimates for a machine are these, times a factor that is measured on it for each stage. So
# only the ratios matter there: they carry a factor from one model's shapes to another's.

# Of an H100 SXM's published 989 and 67 TFLOP/s and 3.35 TB/s, this takes 50%, 50% and 60%.
H100 = Device(
    Counts(flops_16=495e12, flops_32=33.5e12, operations=1e5, touched=2e12, moved=8e9, disk=5e9),
    batch_bytes=20 << 30,
    resident_bytes=55 << 30,
    wave_bytes=20 << 30,
    expert_tokens=8192,
)


def cpu(threads: int) -> Device:
    flops, touched = 50e9 * threads, 5e9 * threads**0.5
    speeds = Counts(flops, flops, operations=5e4, touched=touched, moved=2e9, disk=2e9)
    return Device(speeds, 1 << 26, resident_bytes=2 << 30, wave_bytes=3 << 30, expert_tokens=2048)
