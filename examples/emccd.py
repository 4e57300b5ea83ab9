"""An electron-multiplying camera, in plain NumPy.

    python examples/emccd.py

`frame` takes any `numpy.random.Generator`. This runs it as it is, then with Lanewise's Generator,
and then fused, and compares the mean and the variance of a frame with theory.
"""

import timeit

import numpy as np

import lanewise as lw

EFFICIENCY = 0.9
SPURIOUS_CHARGE = 0.02  # electrons that clocking induces in each pixel
MULTIPLICATION = 300.0
REGISTER_WELL = 400_000  # electrons
READ_NOISE = 50.0  # electrons
GAIN, BIAS = 8.0, 500.0  # electrons to a count; counts


def frame(photons, rng):
    """The counts, given how many photons each pixel expects."""
    electrons = rng.poisson(photons * EFFICIENCY + SPURIOUS_CHARGE)
    # The register turns one electron into an exponential number of them, and so n into a gamma.
    multiplied = np.minimum(rng.gamma(electrons, MULTIPLICATION), REGISTER_WELL)
    counts = rng.normal(multiplied, READ_NOISE) / GAIN + BIAS
    return np.rint(np.clip(counts, 0, 65535)).astype(np.uint16)


def theory(photons):
    """The mean and the variance of a count. Multiplying doubles the variance of the shot noise."""
    electrons = photons * EFFICIENCY + SPURIOUS_CHARGE
    variance = 2 * electrons * MULTIPLICATION**2 + READ_NOISE**2
    return electrons * MULTIPLICATION / GAIN + BIAS, variance / GAIN**2 + 1 / 12


def molecules(side):
    """Fluorescent spots on a background of two photons."""
    rng, (y, x) = np.random.default_rng(0), np.ogrid[:side, :side]
    photons = np.full((side, side), 2.0)
    for row, column in rng.random((60, 2)) * side:
        photons += 150 * np.exp(-((y - row) ** 2) / 8) * np.exp(-((x - column) ** 2) / 8)
    return photons


def seconds(function, *arguments):
    """The first call compiles, so the fastest of a few is taken."""
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=5))


if __name__ == "__main__":
    lw.set_num_threads(1)
    fused, scene = lw.fuse(frame), molecules(1024)
    plain = seconds(frame, scene, np.random.default_rng(1))
    print(f"NumPy: {plain * 1000:.0f} ms")
    for name, function in ("with lw.Generator", frame), ("and with lw.fuse", fused):
        taken = seconds(function, scene, lw.Generator(1))
        print(f"{name}: {taken * 1000:.0f} ms, {plain / taken:.1f} times as fast")

    for photons in 0.1, 5, 200:
        flat, (mean, variance) = (
            fused(np.full(scene.shape, photons), lw.Generator(1)),
            theory(photons),
        )
        found = f"mean {flat.mean():.2f}, variance {flat.var():.0f}"
        print(f"{photons} photons: {found}; theory {mean:.2f}, {variance:.0f}")
