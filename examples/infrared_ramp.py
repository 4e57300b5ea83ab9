"""An infrared array that is read without being reset, up the ramp, in plain NumPy.

    python examples/infrared_ramp.py

`exposure` takes any `numpy.random.Generator`. This runs it as it is, then with Lanewise's
Generator, and then fused, and compares the mean and the variance of each read with theory.
"""

import timeit

import numpy as np

import lanewise as lw

READS = 6
FULL_WELL = 80_000  # electrons
RESPONSE = [-2e-12, -4e-7, 1, 0]  # The signal falls behind the charge as the well fills.
COUPLING = np.array([[0.002, 0.016, 0.002], [0.016, 0.928, 0.016], [0.002, 0.016, 0.002]])
READ_NOISE = 12.0  # electrons
GAIN, BIAS = 2.0, 1000.0  # electrons to a count; counts


def coupled(signal):
    """Capacitance between pixels shows a little of each one's signal in its eight neighbours."""
    height, width = signal.shape
    padded = np.pad(signal, 1, mode="edge")
    shifted = ((i, j, padded[i : i + height, j : j + width]) for i in range(3) for j in range(3))
    return sum(COUPLING[i, j] * part for i, j, part in shifted)


def exposure(electrons, rng):
    """The counts of each read, given how many electrons each pixel expects in all."""
    total = rng.poisson(electrons)
    collected, reads = np.zeros_like(total), []
    for left in range(READS, 0, -1):
        # Each electron that has yet to arrive is as likely to come before any of the reads left.
        collected = collected + rng.binomial(total - collected, 1 / left)
        signal = coupled(np.polyval(RESPONSE, np.minimum(collected, FULL_WELL)))
        counts = rng.normal(signal, READ_NOISE) / GAIN + BIAS
        reads.append(np.rint(np.clip(counts, 0, 65535)).astype(np.uint16))
    return np.stack(reads)


def theory(electrons):
    """The mean and the variance of each read of an evenly lit field, far from the full well."""
    charge = electrons * np.arange(1, READS + 1) / READS
    slope, curvature = (np.polyval(np.polyder(RESPONSE, order), charge) for order in (1, 2))
    mean = np.polyval(RESPONSE, charge) + curvature * charge / 2
    variance = slope**2 * charge * np.square(COUPLING).sum() + READ_NOISE**2
    return mean / GAIN + BIAS, variance / GAIN**2 + 1 / 12


def star_field(side):
    """A faint sky, and stars of which the brightest fill their wells."""
    rng, (y, x) = np.random.default_rng(0), np.ogrid[:side, :side]
    electrons = np.full((side, side), 300.0)
    for row, column, brightness in rng.random((40, 3)) * (side, side, 6):
        electrons += 10**brightness / (1 + ((y - row) ** 2 + (x - column) ** 2) / 9) ** 2
    return electrons


def seconds(function, *arguments):
    """The first call compiles, so the fastest of a few is taken."""
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=3))


if __name__ == "__main__":
    lw.set_num_threads(1)
    fused, scene = lw.fuse(exposure), star_field(1024)
    plain = seconds(exposure, scene, np.random.default_rng(1))
    print(f"NumPy: {plain * 1000:.0f} ms")
    for name, function in ("with lw.Generator", exposure), ("and with lw.fuse", fused):
        taken = seconds(function, scene, lw.Generator(1))
        print(f"{name}: {taken * 1000:.0f} ms, {plain / taken:.1f} times as fast")

    flat = fused(np.full(scene.shape, 30_000.0), lw.Generator(1))[:, 1:-1, 1:-1]
    for number, (read, mean, variance) in enumerate(zip(flat, *theory(30_000), strict=True), 1):
        found = f"mean {read.mean():.2f}, variance {read.var():.1f}"
        print(f"read {number}: {found}; theory {mean:.2f}, {variance:.1f}")
