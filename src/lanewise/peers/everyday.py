"""Forty everyday NumPy functions from nine fields, as rows of `lanewise bench fuse`.

A model wrote them without sight of Lanewise or its docs. Only the decorator has been added, and
the bodies must stay as they are.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from lanewise.ops.fusion.function import fuse

Array = NDArray[Any]

# Image processing


@fuse
def rgb_to_gray(rgb: Array) -> Array:
    """Convert an 8-bit RGB image to 8-bit luma."""
    r, g, b = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    gray = 0.299 * r + 0.587 * g + 0.114 * b
    return np.round(gray).astype(np.uint8)


@fuse
def sobel(img: Array) -> tuple[Array, Array]:
    """Return Sobel gradient magnitude and direction, with replicated borders."""
    p = np.pad(img, 1, mode="edge")
    gx = (p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[1:-1, :-2] + p[2:, :-2])
    gy = (p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[:-2, 1:-1] + p[:-2, 2:])
    return np.hypot(gx, gy), np.arctan2(gy, gx)


@fuse
def alpha_composite(fg: Array, bg: Array) -> Array:
    """Lay an RGBA sprite over an RGB background in fixed-point arithmetic."""
    alpha = fg[:, :, 3:4].astype(np.uint16)
    out = (fg[:, :, :3] * alpha + bg * (255 - alpha) + 127) // 255
    return out.astype(np.uint8)


@fuse
def apply_colormap(data: Array, cmap: Array) -> Array:
    """Stretch data to its range and colour it through a lookup table."""
    lo, hi = data.min(), data.max()
    norm = (data - lo) / (hi - lo)
    idx = (norm * (len(cmap) - 1)).astype(int)
    return cmap[idx]


@fuse
def srgb_to_linear(img: Array) -> Array:
    """Undo the sRGB transfer curve."""
    return np.where(img <= 0.04045, img / 12.92, ((img + 0.055) / 1.055) ** 2.4)


# Astronomy and detectors


@fuse
def calibrate_ccd(
    raw: Array, bias: Array, dark: Array, flat: Array, exptime: float, gain: float
) -> tuple[Array, Array]:
    """Reduce a CCD frame to electrons, and flag saturated or dead pixels."""
    sci = raw.astype(np.float32) - bias
    sci -= dark * exptime
    sci *= gain
    bad = (raw >= 60000) | (flat < 0.5)
    sci /= np.maximum(flat, 0.5)
    sci[bad] = np.nan
    return sci, bad


@fuse
def angular_separation(ra: Array, dec: Array, ra0: float, dec0: float) -> Array:
    """Return the distance in arcseconds of catalogue sources from a pointing."""
    dra = np.radians(ra - ra0)
    d1, d2 = np.radians(dec0), np.radians(dec)
    h = np.sin((d2 - d1) / 2) ** 2 + np.cos(d1) * np.cos(d2) * np.sin(dra / 2) ** 2
    return np.degrees(2 * np.arcsin(np.sqrt(h))) * 3600


@fuse
def sigma_clipped_stack(frames: Array, nsigma: float = 2.5) -> Array:
    """Average a stack of exposures after one round of outlier rejection."""
    mu = frames.mean(axis=0)
    sd = frames.std(axis=0)
    keep = np.abs(frames - mu) <= nsigma * sd
    return (frames * keep).sum(axis=0) / keep.sum(axis=0)


@fuse
def star_centroids(stamps: Array, sky: float) -> tuple[Array, Array, Array]:
    """Return flux and centre of light for each postage stamp."""
    _, ny, nx = stamps.shape
    yy, xx = np.mgrid[:ny, :nx]
    w = np.clip(stamps - sky, 0, None)
    flux = w.sum(axis=(1, 2))
    xc = (w * xx).sum(axis=(1, 2)) / flux
    yc = (w * yy).sum(axis=(1, 2)) / flux
    return flux, xc, yc


@fuse
def hit_energies(words: Array, pedestal: Array, gain: Array) -> Array:
    """Unpack 32-bit readout words and calibrate each hit by its channel."""
    adc = words & 0xFFF
    channel = (words >> 12) & 0x3FF
    valid = (words >> 31) == 0
    energy = (adc.astype(np.float32) - pedestal[channel]) * gain[channel]
    return np.where(valid & (energy > 0), energy, 0)


# Geoscience and weather


@fuse
def ndvi(nir: Array, red: Array, qa: Array) -> Array:
    """Compute the vegetation index, with cloud, shadow and no-data set to NaN."""
    nir = nir.astype("float32")
    red = red.astype("float32")
    with np.errstate(divide="ignore", invalid="ignore"):
        index = (nir - red) / (nir + red)
    index[(qa & 0b11000) != 0] = np.nan
    return index


@fuse
def equivalent_potential_temperature(temp: Array, rh: Array, pressure: Array) -> Array:
    """Compute Bolton's theta-e on pressure levels (K, percent, hPa)."""
    p = pressure[:, np.newaxis, np.newaxis]
    tc = temp - 273.15
    e = rh / 100 * 6.112 * np.exp(17.67 * tc / (tc + 243.5))
    r = 622.0 * e / (p - e)
    t_lcl = 1 / (1 / (temp - 55) - np.log(rh / 100) / 2840) + 55
    theta = temp * (1000 / p) ** (0.2854 * (1 - 0.00028 * r))
    return theta * np.exp((3.376 / t_lcl - 0.00254) * r * (1 + 0.00081 * r))


@fuse
def hillshade(dem: Array, cell: float, azimuth: float, altitude: float) -> Array:
    """Shade a terrain model for a given sun position."""
    dy, dx = np.gradient(dem, cell)
    slope = np.arctan(np.sqrt(dx * dx + dy * dy))
    aspect = np.arctan2(-dx, dy)
    az, alt = np.deg2rad(azimuth), np.deg2rad(altitude)
    shade = np.sin(alt) * np.cos(slope) + np.cos(alt) * np.sin(slope) * np.cos(az - aspect)
    return 255 * shade.clip(0, 1)


@fuse
def wind_speed_direction(u: Array, v: Array) -> tuple[Array, Array]:
    """Return wind speed and the compass direction it blows from."""
    speed = np.sqrt(u**2 + v**2)
    direction = (270 - np.rad2deg(np.arctan2(v, u))) % 360
    return speed, direction


@fuse
def ocean_mean_series(sst: Array, lat: Array) -> Array:
    """Return the area-weighted mean at each time of a field with NaN over land."""
    weights = np.cos(np.deg2rad(lat))[None, :, None]
    total = np.nansum(sst * weights, axis=(1, 2))
    area = np.sum(~np.isnan(sst) * weights, axis=(1, 2))
    return total / area


# Finance


@fuse
def black_scholes(s: Array, k: Array, t: Array, vol: Array, r: float) -> tuple[Array, Array]:
    """Price European calls and puts."""
    d1 = (np.log(s / k) + (r + 0.5 * vol**2) * t) / (vol * np.sqrt(t))
    d2 = d1 - vol * np.sqrt(t)
    discounted = k * np.exp(-r * t)
    call = s * special.ndtr(d1) - discounted * special.ndtr(d2)
    return call, call - s + discounted


@fuse
def max_drawdown(prices: Array) -> Array:
    """Return the worst peak-to-trough loss of each column."""
    peak = np.maximum.accumulate(prices, axis=0)
    return (prices / peak - 1).min(axis=0)


@fuse
def sharpe_ratio(prices: Array, risk_free: float) -> Array:
    """Return the annualised Sharpe ratio of each column of daily prices."""
    excess = np.diff(np.log(prices), axis=0) - risk_free / 252
    return np.sqrt(252) * np.mean(excess, axis=0) / np.std(excess, axis=0, ddof=1)


@fuse
def income_tax(gross: Array, dependants: Array) -> Array:
    """Apply a progressive tax schedule after allowances."""
    x = np.maximum(gross - 12_000 - 2_500 * dependants, 0)
    return np.select(
        [x <= 20_000, x <= 60_000, x <= 150_000],
        [0.1 * x, 2_000 + 0.22 * (x - 20_000), 10_800 + 0.32 * (x - 60_000)],
        default=39_600 + 0.45 * (x - 150_000),
    )


# Machine learning


@fuse
def softmax(logits: Array) -> Array:
    """Turn each row of logits into probabilities."""
    e = np.exp(logits - np.max(logits, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


@fuse
def layer_norm(x: Array, gamma: Array, beta: Array, eps: float = 1e-5) -> Array:
    """Normalise the last axis, then scale and shift."""
    mean = x.mean(-1, keepdims=True)
    var = x.var(-1, keepdims=True)
    return gamma * (x - mean) / np.sqrt(var + eps) + beta


@fuse
def gelu(x: Array) -> Array:
    """Apply the tanh form of the GELU activation."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * np.power(x, 3))))


@fuse
def adam_step(
    w: Array, grad: Array, m: Array, v: Array, step: int, lr: float
) -> tuple[Array, Array, Array]:
    """Return the weights and moments after one Adam update."""
    b1, b2 = 0.9, 0.999
    m = b1 * m + (1 - b1) * grad
    v = b2 * v + (1 - b2) * np.square(grad)
    m_hat = m / (1 - b1**step)
    v_hat = v / (1 - b2**step)
    return w - lr * m_hat / (np.sqrt(v_hat) + 1e-8), m, v


@fuse
def box_iou(a: Array, b: Array) -> Array:
    """Return pairwise intersection over union for two sets of xyxy boxes."""
    area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
    area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    w = np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])
    h = np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])
    inter = w.clip(min=0) * h.clip(min=0)
    return inter / (area_a[:, None] + area_b - inter)


# Physics simulation


@fuse
def heat_step(u: Array, alpha: float, dt: float, dx: float) -> Array:
    """Advance 3-D diffusion one explicit step with fixed boundaries."""
    new = u.copy()
    new[1:-1, 1:-1, 1:-1] += (alpha * dt / dx**2) * (
        u[2:, 1:-1, 1:-1]
        + u[:-2, 1:-1, 1:-1]
        + u[1:-1, 2:, 1:-1]
        + u[1:-1, :-2, 1:-1]
        + u[1:-1, 1:-1, 2:]
        + u[1:-1, 1:-1, :-2]
        - 6 * u[1:-1, 1:-1, 1:-1]
    )
    return new


@fuse
def ising_energy(spins: Array, coupling: float, field: float) -> Array:
    """Return the local energy at each site of a periodic Ising lattice."""
    neighbours = (
        np.roll(spins, 1, axis=0)
        + np.roll(spins, -1, axis=0)
        + np.roll(spins, 1, axis=1)
        + np.roll(spins, -1, axis=1)
    )
    return -spins * (coupling * neighbours + field)


@fuse
def lennard_jones(dr: Array, box: float, cutoff: float) -> tuple[Array, Array]:
    """Return pair forces and energies under the minimum-image convention."""
    dr = dr - box * np.rint(dr / box)
    r2 = np.sum(dr**2, axis=1)
    inv6 = (1.0 / r2) ** 3
    inside = r2 < cutoff**2
    energy = np.where(inside, 4 * inv6 * (inv6 - 1), 0.0)
    f = np.where(inside, 24 * inv6 * (2 * inv6 - 1) / r2, 0.0)
    return f[:, None] * dr, energy


@fuse
def burgers_step(u: Array, dt: float, dx: float) -> Array:
    """Advance the inviscid Burgers equation with the Rusanov flux."""
    padded = np.concatenate((u[-1:], u, u[:1]))
    left, right = padded[:-1], padded[1:]
    speed = np.maximum(abs(left), abs(right))
    flux = 0.25 * (left**2 + right**2) - 0.5 * speed * (right - left)
    return u - dt / dx * (flux[1:] - flux[:-1])


@fuse
def drag_step(pos: Array, vel: Array, drag: float, dt: float) -> tuple[Array, Array]:
    """Move particles one step under gravity and quadratic drag."""
    gravity = np.array([0.0, 0.0, -9.81])
    speed = np.linalg.norm(vel, axis=1, keepdims=True)
    vel = vel + dt * (gravity - drag * speed * vel)
    return pos + dt * vel, vel


# Signal processing


@fuse
def mu_law_encode(pcm: Array) -> Array:
    """Compand 16-bit audio to 8 bits."""
    x = pcm / 32768.0
    y = np.sign(x) * np.log1p(255 * np.abs(x)) / np.log1p(255)
    return ((y + 1) / 2 * 255 + 0.5).astype(np.uint8)


@fuse
def frame_features(audio: Array, frame: int) -> tuple[Array, Array]:
    """Return the level in dB and the zero-crossing count of each frame."""
    frames = audio[: len(audio) // frame * frame].reshape(-1, frame)
    rms = np.sqrt(np.mean(frames**2, axis=1))
    negative = np.signbit(frames)
    crossings = np.count_nonzero(negative[:, 1:] != negative[:, :-1], axis=1)
    return 20 * np.log10(rms + 1e-10), crossings


@fuse
def moving_average(x: Array, window: int) -> Array:
    """Smooth a trace with a boxcar by differencing its running sum."""
    c = np.cumsum(np.insert(x, 0, 0.0))
    return (c[window:] - c[:-window]) / window


@fuse
def find_peaks(x: Array, height: float) -> Array:
    """Mark the local maxima that exceed a height."""
    peaks = np.zeros(x.shape, dtype=bool)
    peaks[1:-1] = (x[1:-1] > x[:-2]) & (x[1:-1] >= x[2:]) & (x[1:-1] > height)
    return peaks


# Statistics


@fuse
def welch_t(a: Array, b: Array) -> tuple[Array, Array]:
    """Return Welch's t statistic and degrees of freedom for each row."""
    na, nb = a.shape[1], b.shape[1]
    va = a.var(axis=1, ddof=1) / na
    vb = b.var(axis=1, ddof=1) / nb
    t = (a.mean(axis=1) - b.mean(axis=1)) / np.sqrt(va + vb)
    return t, (va + vb) ** 2 / (va**2 / (na - 1) + vb**2 / (nb - 1))


@fuse
def poisson_loglik(counts: Array, rate: Array) -> Array:
    """Return the Poisson log-likelihood of each row of counts."""
    return np.sum(special.xlogy(counts, rate) - rate - special.gammaln(counts + 1), axis=1)


@fuse
def mixture_posterior(x: Array, mu: Array, sigma: Array, weight: Array) -> Array:
    """Return component responsibilities in a 1-D Gaussian mixture."""
    z = (x[:, None] - mu) / sigma
    dens = weight * np.exp(-0.5 * z**2) / (sigma * np.sqrt(2 * np.pi))
    dens /= dens.sum(axis=1)[:, None]
    return dens


# Biology and medicine


@fuse
def ct_window(stored: Array, slope: float, intercept: float, level: float, width: float) -> Array:
    """Convert CT values to Hounsfield units and window them for display."""
    hu = stored * slope + intercept
    lo, hi = level - width / 2, level + width / 2
    return ((np.clip(hu, lo, hi) - lo) / width * 255).astype(np.uint8)


@fuse
def read_quality(bases: Array, quals: Array) -> tuple[Array, Array]:
    """Return GC fraction and expected error count for each sequencing read."""
    gc = ((bases == ord("G")) | (bases == ord("C"))).mean(axis=1)
    error_table = 10.0 ** (-np.arange(94) / 10)
    return gc, error_table[quals - 33].sum(axis=1)


@fuse
def egfr(creatinine: Array, age: Array, female: Array) -> Array:
    """Estimate kidney filtration rate by the 2021 CKD-EPI equation."""
    kappa = np.where(female, 0.7, 0.9)
    alpha = np.where(female, -0.241, -0.302)
    ratio = creatinine / kappa
    rate = 142 * np.minimum(ratio, 1) ** alpha * np.maximum(ratio, 1) ** -1.2 * 0.9938**age
    rate[female] *= 1.012
    return rate


@fuse
def dice_per_slice(prob: Array, labels: Array, organ: int) -> Array:
    """Return the Dice overlap of a predicted segmentation on each slice."""
    pred = prob > 0.5
    truth = labels == organ
    overlap = np.logical_and(pred, truth).sum(axis=(1, 2))
    return (2.0 * overlap + 1) / (pred.sum(axis=(1, 2)) + truth.sum(axis=(1, 2)) + 1)


# Arguments


def side(n: int) -> int:
    """Return the side of a square of about n elements."""
    return max(4, round(math.sqrt(n)))


def square(n: int) -> tuple[int, int]:
    """Return a square shape of about n elements."""
    return side(n), side(n)


def stack(n: int, depth: int) -> tuple[int, int, int]:
    """Return the shape of depth square planes with about n elements in all."""
    return depth, *square(n // depth)


def rows(n: int, width: int) -> tuple[int, int]:
    """Return a shape of the given width and about n elements."""
    return max(2, n // width), width


def f32(x: Array) -> Array:
    """Cast to single precision."""
    return x.astype(np.float32)


def pixels(rng: np.random.Generator, n: int, channels: int) -> Array:
    """Make an 8-bit image of about n pixels."""
    return rng.integers(0, 256, (*square(n), channels), dtype=np.uint8)


def terrain(rng: np.random.Generator, n: int) -> Array:
    """Make rolling hills with some roughness."""
    t = np.arange(side(n))
    return 800 + 200 * np.sin(t / 17)[:, None] * np.cos(t / 23) + rng.normal(0, 2, square(n))


def price_paths(rng: np.random.Generator, n: int) -> Array:
    """Make daily prices, with days down the rows and assets across."""
    days = min(1260, 2 * side(n))
    return 100 * np.exp(rng.normal(3e-4, 0.015, (days, n // days)).cumsum(axis=0))


def boxes(rng: np.random.Generator, count: int) -> Array:
    """Make xyxy bounding boxes."""
    corner = rng.uniform(0, 500, (count, 2))
    return f32(np.hstack([corner, corner + rng.uniform(10, 200, (count, 2))]))


def tone(rng: np.random.Generator, n: int) -> Array:
    """Make a noisy tone within plus or minus one."""
    return np.clip(0.4 * np.sin(0.06 * np.arange(n)) + rng.normal(0, 0.1, n), -0.99, 0.99)


def stars(rng: np.random.Generator, n: int) -> Array:
    """Make 15 by 15 cut-outs of stars on a sky of 100 counts."""
    profile = np.exp(-((np.arange(15) - 7) ** 2) / 8)
    peak = rng.uniform(200, 5000, (n // 225, 1, 1))
    return rng.poisson(100 + peak * profile[:, None] * profile).astype(np.float64)


def sea_surface(rng: np.random.Generator, n: int) -> tuple[Array, Array]:
    """Make twelve months of sea temperature with land as NaN, and the latitudes."""
    sst = f32(rng.normal(288, 6, stack(n, 12)))
    sst[:, terrain(rng, n // 12) > 870] = np.nan
    return sst, np.linspace(-89, 89, sst.shape[1])


def pair_vectors(rng: np.random.Generator, n: int) -> Array:
    """Make neighbour-list separations, some across the edge of a box of side 20."""
    d = rng.normal(size=rows(n, 3))
    d *= rng.uniform(0.9, 3.0, (len(d), 1)) / np.linalg.norm(d, axis=1, keepdims=True)
    return d + 20.0 * rng.choice([-1, 0, 1], d.shape, p=[0.05, 0.9, 0.05])


# Each maker takes a generator and about how many elements to make.
INPUTS: dict[Callable[..., Any], Callable[[np.random.Generator, int], tuple[Any, ...]]] = {
    rgb_to_gray: lambda rng, n: (pixels(rng, n // 3, 3),),
    sobel: lambda rng, n: (f32(rng.random(square(n))),),
    alpha_composite: lambda rng, n: (pixels(rng, n // 4, 4), pixels(rng, n // 4, 3)),
    apply_colormap: lambda rng, n: (
        terrain(rng, n),
        rng.integers(0, 256, (256, 3), dtype=np.uint8),
    ),
    srgb_to_linear: lambda rng, n: (f32(pixels(rng, n // 3, 3) / 255),),
    calibrate_ccd: lambda rng, n: (
        rng.lognormal(8, 1, square(n)).clip(0, 65535).astype(np.uint16),
        f32(rng.normal(300, 3, square(n))),
        f32(rng.exponential(0.02, square(n))),
        f32(np.where(rng.random(square(n)) < 0.002, 0, rng.normal(1, 0.03, square(n)))),
        120.0,
        1.4,
    ),
    angular_separation: lambda rng, n: (
        rng.uniform(0, 360, n),
        np.degrees(np.arcsin(rng.uniform(-1, 1, n))),
        83.63,
        22.01,
    ),
    sigma_clipped_stack: lambda rng, n: (
        f32(rng.normal(1000, 30, stack(n, 12)) + 5000 * (rng.random(stack(n, 12)) < 0.005)),
        2.5,
    ),
    star_centroids: lambda rng, n: (stars(rng, n), 100.0),
    hit_energies: lambda rng, n: (
        rng.integers(0, 2**22, n, dtype=np.uint32) | (rng.random(n) < 0.02).astype(np.uint32) << 31,
        f32(rng.normal(200, 10, 1024)),
        f32(rng.normal(0.25, 0.01, 1024)),
    ),
    ndvi: lambda rng, n: (
        rng.integers(1000, 6000, square(n), dtype=np.uint16),
        rng.integers(200, 3000, square(n), dtype=np.uint16),
        rng.choice(np.array([64, 8, 16], np.uint16), square(n), p=[0.85, 0.1, 0.05]),
    ),
    equivalent_potential_temperature: lambda rng, n: (
        np.linspace(295, 230, 8)[:, None, None] + rng.normal(0, 4, stack(n, 8)),
        rng.uniform(5, 100, stack(n, 8)),
        np.linspace(1000, 300, 8),
    ),
    hillshade: lambda rng, n: (terrain(rng, n), 30.0, 315.0, 45.0),
    wind_speed_direction: lambda rng, n: (
        f32(rng.normal(4, 7, square(n))),
        f32(rng.normal(0, 6, square(n))),
    ),
    ocean_mean_series: sea_surface,
    black_scholes: lambda rng, n: (
        rng.uniform(80, 120, n),
        rng.uniform(60, 140, n),
        rng.uniform(0.05, 3, n),
        rng.uniform(0.1, 0.6, n),
        0.04,
    ),
    max_drawdown: lambda rng, n: (price_paths(rng, n),),
    sharpe_ratio: lambda rng, n: (price_paths(rng, n), 0.03),
    income_tax: lambda rng, n: (rng.lognormal(10.8, 0.7, n), rng.integers(0, 5, n)),
    softmax: lambda rng, n: (f32(rng.normal(0, 3, rows(n, 100))),),
    layer_norm: lambda rng, n: (
        f32(rng.normal(0.1, 2, rows(n, 256))),
        f32(rng.normal(1, 0.1, 256)),
        f32(rng.normal(0, 0.1, 256)),
        1e-5,
    ),
    gelu: lambda rng, n: (f32(rng.normal(0, 1.5, rows(n, 128))),),
    adam_step: lambda rng, n: (
        f32(rng.normal(0, 0.05, n)),
        f32(rng.normal(0, 0.01, n)),
        f32(rng.normal(0, 0.003, n)),
        f32(rng.gamma(4, 2.5e-5, n)),
        500,
        1e-3,
    ),
    box_iou: lambda rng, n: (boxes(rng, side(n)), boxes(rng, side(n))),
    heat_step: lambda rng, n: (
        rng.uniform(280, 400, (round(n ** (1 / 3)),) * 3),
        1e-4,
        0.1,
        0.01,
    ),
    ising_energy: lambda rng, n: (rng.choice(np.array([-1, 1], np.int8), square(n)), 1.0, 0.1),
    lennard_jones: lambda rng, n: (pair_vectors(rng, n), 20.0, 2.5),
    burgers_step: lambda rng, n: (tone(rng, n), 0.4 / n, 1.0 / n),
    drag_step: lambda rng, n: (
        rng.uniform(0, 100, rows(n, 3)),
        rng.normal(0, 10, rows(n, 3)),
        0.02,
        0.01,
    ),
    mu_law_encode: lambda rng, n: ((tone(rng, n) * 32767).astype(np.int16),),
    frame_features: lambda rng, n: (f32(tone(rng, n)), 256),
    moving_average: lambda rng, n: (tone(rng, n), 25),
    find_peaks: lambda rng, n: (f32(tone(rng, n)), 0.45),
    welch_t: lambda rng, n: (rng.normal(8, 1, rows(n, 24)), rng.normal(8.2, 1.3, (n // 24, 18))),
    poisson_loglik: lambda rng, n: (rng.poisson(6, rows(n, 50)), rng.gamma(9, 0.7, rows(n, 50))),
    mixture_posterior: lambda rng, n: (
        rng.normal(1, 2.5, n),
        np.array([-2.0, 0.0, 1.5, 4.0]),
        np.array([1.0, 0.6, 0.8, 1.5]),
        np.array([0.2, 0.3, 0.35, 0.15]),
    ),
    ct_window: lambda rng, n: (
        rng.normal(1000, 300, stack(n, 4)).clip(0, 4095).astype(np.int16),
        1.0,
        -1024.0,
        40.0,
        400.0,
    ),
    read_quality: lambda rng, n: (
        rng.choice(np.frombuffer(b"ACGT", np.uint8), rows(n, 150)),
        rng.integers(35, 75, rows(n, 150), dtype=np.uint8),
    ),
    egfr: lambda rng, n: (rng.lognormal(0, 0.35, n), rng.integers(18, 95, n), rng.random(n) < 0.5),
    dice_per_slice: lambda rng, n: (
        f32(rng.beta(0.3, 0.8, stack(n, 16))),
        rng.integers(0, 4, stack(n, 16), dtype=np.uint8),
        2,
    ),
}

EVERYDAY = {f"{__name__}:{function.__name__}": function for function in INPUTS}
"""The functions, by what a `Call` names them."""
