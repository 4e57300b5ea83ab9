"""The functions of `peers.everyday` as single-threaded Numba loops, which a model wrote."""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
F = np.float32

fast = numba.njit(error_model="numpy", fastmath=True)
# For code that reads or writes NaN or infinity.
fast_nan = numba.njit(error_model="numpy", fastmath={"reassoc", "contract", "arcp", "nsz", "afn"})
# For results rounded to integers, where the last bit can change the answer.
exact = numba.njit(error_model="numpy")


@exact
def rgb_to_gray(rgb: Array) -> Array:
    """Convert RGB to luma."""
    src = rgb.ravel()
    out = np.empty(src.size // 3, np.uint8)
    for i in range(out.size):
        gray = 0.299 * src[3 * i] + 0.587 * src[3 * i + 1] + 0.114 * src[3 * i + 2]
        out[i] = np.uint8(np.rint(gray))
    return out.reshape(rgb.shape[:2])


@fast
def sobel(img: Array) -> tuple[Array, Array]:
    """Return gradient magnitude and direction."""
    h, w = img.shape
    mag, angle = np.empty_like(img), np.empty_like(img)
    for i in range(h):
        up, mid, down = img[max(i - 1, 0)], img[i], img[min(i + 1, h - 1)]
        for j in range(w):
            a, b = max(j - 1, 0), min(j + 1, w - 1)
            gx = (up[b] + F(2) * mid[b] + down[b]) - (up[a] + F(2) * mid[a] + down[a])
            gy = (down[a] + F(2) * down[j] + down[b]) - (up[a] + F(2) * up[j] + up[b])
            mag[i, j] = math.sqrt(gx * gx + gy * gy)
            angle[i, j] = math.atan2(gy, gx)
    return mag, angle


@fast
def alpha_composite(fg: Array, bg: Array) -> Array:
    """Lay RGBA over RGB."""
    top, base = fg.ravel(), bg.ravel()
    out = np.empty_like(base)
    for i in range(base.size // 3):
        a = np.int32(top[4 * i + 3])
        for c in range(3):
            mix = np.int32(top[4 * i + c]) * a + np.int32(base[3 * i + c]) * (255 - a) + 127
            out[3 * i + c] = np.uint16(mix) // np.uint16(255)
    return out.reshape(bg.shape)


@exact
def apply_colormap(data: Array, cmap: Array) -> Array:
    """Colour data through an RGB table."""
    x = data.ravel()
    lo = hi = x[0]
    for i in range(x.size):
        lo, hi = min(lo, x[i]), max(hi, x[i])
    out = np.empty(3 * x.size, cmap.dtype)
    for i in range(x.size):
        k = np.uint32((x[i] - lo) / (hi - lo) * (len(cmap) - 1))
        for c in range(3):
            out[3 * i + c] = cmap[k, c]
    return out.reshape((*data.shape, 3))


@fast
def srgb_to_linear(img: Array) -> Array:
    """Undo the sRGB curve."""
    x = img.ravel()
    out = np.empty_like(x)
    for i in range(x.size):
        v = x[i]
        out[i] = v / F(12.92) if v <= F(0.04045) else ((v + F(0.055)) / F(1.055)) ** F(2.4)
    return out.reshape(img.shape)


@fast_nan
def calibrate_ccd(
    raw: Array, bias: Array, dark: Array, flat: Array, exptime: float, gain: float
) -> tuple[Array, Array]:
    """Reduce a CCD frame."""
    sci, bad = np.empty(raw.shape, np.float32), np.empty(raw.shape, np.bool_)
    for i in range(raw.shape[0]):
        for j in range(raw.shape[1]):
            flag = (raw[i, j] >= 60000) | (flat[i, j] < F(0.5))
            v = (F(raw[i, j]) - bias[i, j] - dark[i, j] * F(exptime)) * F(gain) / flat[i, j]
            sci[i, j] = F(np.nan) if flag else v
            bad[i, j] = flag
    return sci, bad


@fast
def angular_separation(ra: Array, dec: Array, ra0: float, dec0: float) -> Array:
    """Return haversine distances in arcseconds."""
    out = np.empty_like(ra)
    d1 = math.radians(dec0)
    c1 = math.cos(d1)
    for i in range(ra.size):
        d2 = math.radians(dec[i])
        a, b = math.sin((d2 - d1) / 2), math.sin(math.radians(ra[i] - ra0) / 2)
        out[i] = math.degrees(math.asin(math.sqrt(a * a + c1 * math.cos(d2) * b * b))) * 7200
    return out


@fast
def sigma_clipped_stack(frames: Array, nsigma: float = 2.5) -> Array:
    """Average exposures without outliers, one image row at a time."""
    n, h, w = frames.shape
    out = np.empty((h, w))
    mu, limit, total = np.empty(w, np.float32), np.empty(w, np.float32), np.empty(w, np.float32)
    count = np.empty(w, np.int32)
    for i in range(h):
        mu[:], limit[:], total[:], count[:] = 0, 0, 0, 0
        for k in range(n):
            for j in range(w):
                mu[j] += frames[k, i, j]
        for j in range(w):
            mu[j] /= F(n)
        for k in range(n):
            for j in range(w):
                d = frames[k, i, j] - mu[j]
                limit[j] += d * d
        for j in range(w):
            limit[j] = F(nsigma) * math.sqrt(limit[j] / F(n))
        for k in range(n):
            for j in range(w):
                v = frames[k, i, j]
                keep = abs(v - mu[j]) <= limit[j]
                total[j] += v if keep else F(0)
                count[j] += keep
        for j in range(w):
            out[i, j] = total[j] / count[j]
    return out


@fast
def star_centroids(stamps: Array, sky: float) -> tuple[Array, Array, Array]:
    """Return flux and centre of light."""
    n, ny, nx = stamps.shape
    flux, xc, yc = np.empty(n), np.empty(n), np.empty(n)
    for k in range(n):
        s = sx = sy = 0.0
        for y in range(ny):
            for x in range(nx):
                w = max(stamps[k, y, x] - sky, 0.0)
                s, sx, sy = s + w, sx + w * x, sy + w * y
        flux[k], xc[k], yc[k] = s, sx / s, sy / s
    return flux, xc, yc


@fast
def hit_energies(words: Array, pedestal: Array, gain: Array) -> Array:
    """Unpack and calibrate hits."""
    out = np.empty(words.size, np.float32)
    for i in range(words.size):
        w = words[i]
        channel = (w >> 12) & 0x3FF
        e = (F(w & 0xFFF) - pedestal[channel]) * gain[channel]
        out[i] = max(e, F(0)) if w >> 31 == 0 else F(0)
    return out


@fast_nan
def ndvi(nir: Array, red: Array, qa: Array) -> Array:
    """Compute the masked vegetation index."""
    out = np.empty(nir.shape, np.float32)
    for i in range(nir.shape[0]):
        for j in range(nir.shape[1]):
            a, b = F(nir[i, j]), F(red[i, j])
            out[i, j] = F(np.nan) if qa[i, j] & 0b11000 else (a - b) / (a + b)
    return out


@fast
def equivalent_potential_temperature(temp: Array, rh: Array, pressure: Array) -> Array:
    """Compute theta-e."""
    out = np.empty_like(temp)
    for k in range(temp.shape[0]):
        p = pressure[k]
        logp = math.log(1000 / p)
        for i in range(temp.shape[1]):
            for j in range(temp.shape[2]):
                t, h = temp[k, i, j], rh[k, i, j] / 100
                tc = t - 273.15
                e = h * 6.112 * math.exp(17.67 * tc / (tc + 243.5))
                r = 622.0 * e / (p - e)
                t_lcl = 1 / (1 / (t - 55) - math.log(h) / 2840) + 55
                moist = (3.376 / t_lcl - 0.00254) * r * (1 + 0.00081 * r)
                out[k, i, j] = t * math.exp(logp * 0.2854 * (1 - 0.00028 * r) + moist)
    return out


@fast
def hillshade(dem: Array, cell: float, azimuth: float, altitude: float) -> Array:
    """Shade terrain by the same slope and aspect formula."""
    h, w = dem.shape
    out = np.empty_like(dem)
    az, alt = math.radians(azimuth), math.radians(altitude)
    sin_alt, cos_alt = math.sin(alt), math.cos(alt)
    for i in range(h):
        up, down = max(i - 1, 0), min(i + 1, h - 1)
        for j in range(w):
            a, b = max(j - 1, 0), min(j + 1, w - 1)
            dy = (dem[down, j] - dem[up, j]) / ((down - up) * cell)
            dx = (dem[i, b] - dem[i, a]) / ((b - a) * cell)
            slope = math.atan(math.sqrt(dx * dx + dy * dy))
            facing = math.cos(az - math.atan2(-dx, dy))
            shade = sin_alt * math.cos(slope) + cos_alt * math.sin(slope) * facing
            out[i, j] = 255 * min(max(shade, 0.0), 1.0)
    return out


@fast
def wind_speed_direction(u: Array, v: Array) -> tuple[Array, Array]:
    """Return wind speed and direction."""
    speed, direction = np.empty_like(u), np.empty_like(u)
    for i in range(u.shape[0]):
        for j in range(u.shape[1]):
            a, b = u[i, j], v[i, j]
            speed[i, j] = math.sqrt(a * a + b * b)
            d = F(270) - math.atan2(b, a) * F(180 / math.pi)
            direction[i, j] = d - F(360) if d >= F(360) else d
    return speed, direction


@fast_nan
def ocean_mean_series(sst: Array, lat: Array) -> Array:
    """Return area-weighted means, skipping NaN."""
    weights = np.cos(np.deg2rad(lat))
    out = np.empty(len(sst))
    for t in range(len(sst)):
        total = area = 0.0
        for i in range(sst.shape[1]):
            s, count = 0.0, 0
            for j in range(sst.shape[2]):
                v = sst[t, i, j]
                ok = not math.isnan(v)
                s += v if ok else F(0)
                count += ok
            total += s * weights[i]
            area += count * weights[i]
        out[t] = total / area
    return out


@fast
def black_scholes(s: Array, k: Array, t: Array, vol: Array, r: float) -> tuple[Array, Array]:
    """Price calls and puts."""
    call, put = np.empty_like(s), np.empty_like(s)
    q = -math.sqrt(0.5)
    for i in range(s.size):
        sd = vol[i] * math.sqrt(t[i])
        d1 = (math.log(s[i] / k[i]) + (r + 0.5 * vol[i] ** 2) * t[i]) / sd
        discounted = k[i] * math.exp(-r * t[i])
        c = 0.5 * (s[i] * math.erfc(q * d1) - discounted * math.erfc(q * (d1 - sd)))
        call[i], put[i] = c, c - s[i] + discounted
    return call, put


@fast
def max_drawdown(prices: Array) -> Array:
    """Return each column's worst loss."""
    peak, worst = prices[0].copy(), np.zeros(prices.shape[1])
    for i in range(len(prices)):
        for j in range(peak.size):
            p = prices[i, j]
            top = max(peak[j], p)
            peak[j], worst[j] = top, min(worst[j], p / top - 1)
    return worst


@fast
def sharpe_ratio(prices: Array, risk_free: float) -> Array:
    """Return each column's Sharpe ratio in one pass."""
    n, m = len(prices) - 1, prices.shape[1]
    s, ss = np.zeros(m), np.zeros(m)
    for i in range(n):
        for j in range(m):
            e = math.log(prices[i + 1, j] / prices[i, j]) - risk_free / 252
            s[j] += e
            ss[j] += e * e
    for j in range(m):
        mean = s[j] / n
        s[j] = math.sqrt(252) * mean / math.sqrt((ss[j] - s[j] * mean) / (n - 1))
    return s


@fast
def income_tax(gross: Array, dependants: Array) -> Array:
    """Apply the tax schedule."""
    out = np.empty_like(gross)
    for i in range(gross.size):
        x = max(gross[i] - 12_000 - 2_500 * dependants[i], 0.0)
        tax = 39_600 + 0.45 * (x - 150_000)
        tax = 10_800 + 0.32 * (x - 60_000) if x <= 150_000 else tax
        tax = 2_000 + 0.22 * (x - 20_000) if x <= 60_000 else tax
        out[i] = 0.1 * x if x <= 20_000 else tax
    return out


@fast
def softmax(logits: Array) -> Array:
    """Turn rows into probabilities."""
    n, m = logits.shape
    out = np.empty_like(logits)
    for i in range(n):
        top, total = logits[i, 0], F(0)
        for j in range(m):
            top = max(top, logits[i, j])
        for j in range(m):
            e = math.exp(logits[i, j] - top)
            out[i, j] = e
            total += e
        scale = F(1) / total
        for j in range(m):
            out[i, j] *= scale
    return out


@fast
def layer_norm(x: Array, gamma: Array, beta: Array, eps: float = 1e-5) -> Array:
    """Normalise rows."""
    n, m = x.shape
    out = np.empty_like(x)
    for i in range(n):
        mean = ss = F(0)
        for j in range(m):
            mean += x[i, j]
        mean /= F(m)
        for j in range(m):
            d = x[i, j] - mean
            ss += d * d
        scale = F(1) / math.sqrt(ss / F(m) + F(eps))
        for j in range(m):
            out[i, j] = gamma[j] * (x[i, j] - mean) * scale + beta[j]
    return out


@fast
def gelu(x: Array) -> Array:
    """Apply GELU."""
    src = x.ravel()
    out = np.empty_like(src)
    c = F(math.sqrt(2 / math.pi))
    for i in range(src.size):
        v = src[i]
        out[i] = F(0.5) * v * (F(1) + math.tanh(c * (v + F(0.044715) * v * v * v)))
    return out.reshape(x.shape)


@fast
def adam_step(
    w: Array, grad: Array, m: Array, v: Array, step: int, lr: float
) -> tuple[Array, Array, Array]:
    """Take one Adam step."""
    w2, m2, v2 = np.empty_like(w), np.empty_like(w), np.empty_like(w)
    c1, c2 = F(lr / (1 - 0.9**step)), F(1 / (1 - 0.999**step))
    for i in range(w.size):
        g = grad[i]
        a, b = F(0.9) * m[i] + F(0.1) * g, F(0.999) * v[i] + F(0.001) * g * g
        w2[i], m2[i], v2[i] = w[i] - c1 * a / (math.sqrt(b * c2) + F(1e-8)), a, b
    return w2, m2, v2


@fast
def box_iou(a: Array, b: Array) -> Array:
    """Return pairwise intersection over union."""
    out = np.empty((len(a), len(b)), a.dtype)
    bt = b.T.copy()  # Small, and gives the inner loop unit stride.
    for i in range(len(a)):
        x0, y0, x1, y1 = a[i, 0], a[i, 1], a[i, 2], a[i, 3]
        area = (x1 - x0) * (y1 - y0)
        for j in range(len(b)):
            u0, v0, u1, v1 = bt[0, j], bt[1, j], bt[2, j], bt[3, j]
            inter = max(min(x1, u1) - max(x0, u0), F(0)) * max(min(y1, v1) - max(y0, v0), F(0))
            out[i, j] = inter / (area + (u1 - u0) * (v1 - v0) - inter)
    return out


@fast
def heat_step(u: Array, alpha: float, dt: float, dx: float) -> Array:
    """Advance 3-D diffusion."""
    nz, ny, nx = u.shape
    out = np.empty_like(u)
    c = alpha * dt / dx**2
    for k in range(nz):
        for i in range(ny):
            row, dst = u[k, i], out[k, i]
            if k == 0 or k == nz - 1 or i == 0 or i == ny - 1:
                for j in range(nx):
                    dst[j] = row[j]
                continue
            dst[0], dst[-1] = row[0], row[-1]
            p, q, r, s = u[k + 1, i], u[k - 1, i], u[k, i + 1], u[k, i - 1]
            for j in range(nx - 2):
                near = p[j + 1] + q[j + 1] + r[j + 1] + s[j + 1] + row[j + 2] + row[j]
                dst[j + 1] = row[j + 1] + c * (near - 6 * row[j + 1])
    return out


@fast
def ising_energy(spins: Array, coupling: float, field: float) -> Array:
    """Return local energies on a periodic lattice."""
    h, w = spins.shape
    out = np.empty((h, w))
    for i in range(h):
        up, row, down = spins[i - 1], spins[i], spins[(i + 1) % h]
        for j in range(w - 2):
            near = np.int32(up[j + 1] + down[j + 1] + row[j] + row[j + 2])
            out[i, j + 1] = -(coupling * near + field) * row[j + 1]
        for j in (0, w - 1):
            near = np.int32(up[j] + down[j] + row[j - 1] + row[(j + 1) % w])
            out[i, j] = -(coupling * near + field) * row[j]
    return out


@fast
def lennard_jones(dr: Array, box: float, cutoff: float) -> tuple[Array, Array]:
    """Return pair forces and energies."""
    d = dr.ravel()
    force, energy = np.empty_like(d), np.empty(len(dr))
    for i in range(len(dr)):
        x, y, z = d[3 * i], d[3 * i + 1], d[3 * i + 2]
        x -= box * np.rint(x / box)
        y -= box * np.rint(y / box)
        z -= box * np.rint(z / box)
        r2 = x * x + y * y + z * z
        inv2 = 1 / r2 if r2 < cutoff * cutoff else 0.0
        inv6 = inv2 * inv2 * inv2
        f = 24 * inv6 * (2 * inv6 - 1) * inv2
        energy[i] = 4 * inv6 * (inv6 - 1)
        force[3 * i], force[3 * i + 1], force[3 * i + 2] = f * x, f * y, f * z
    return force.reshape(dr.shape), energy


@fast
def _rusanov(a: float, b: float) -> float:
    """Return the flux between two cells."""
    return 0.25 * (a * a + b * b) - 0.5 * max(abs(a), abs(b)) * (b - a)


@fast
def burgers_step(u: Array, dt: float, dx: float) -> Array:
    """Advance Burgers' equation."""
    out = np.empty_like(u)
    n, c = u.size, dt / dx
    for i in range(n - 2):
        out[i + 1] = u[i + 1] - c * (_rusanov(u[i + 1], u[i + 2]) - _rusanov(u[i], u[i + 1]))
    for i in (0, n - 1):
        out[i] = u[i] - c * (_rusanov(u[i], u[(i + 1) % n]) - _rusanov(u[i - 1], u[i]))
    return out


@fast
def drag_step(pos: Array, vel: Array, drag: float, dt: float) -> tuple[Array, Array]:
    """Move particles one step."""
    p, v = pos.ravel(), vel.ravel()
    p2, v2 = np.empty_like(p), np.empty_like(v)
    for i in range(len(pos)):
        j = 3 * i
        x, y, z = v[j], v[j + 1], v[j + 2]
        k = 1 - dt * drag * math.sqrt(x * x + y * y + z * z)
        x, y, z = k * x, k * y, k * z - 9.81 * dt
        v2[j], v2[j + 1], v2[j + 2] = x, y, z
        p2[j], p2[j + 1], p2[j + 2] = p[j] + dt * x, p[j + 1] + dt * y, p[j + 2] + dt * z
    return p2.reshape(pos.shape), v2.reshape(vel.shape)


@fast
def mu_law_encode(pcm: Array) -> Array:
    """Compand audio."""
    out = np.empty(pcm.size, np.uint8)
    scale = 127.5 / math.log1p(255.0)
    for i in range(pcm.size):
        x = pcm[i] / 32768.0
        out[i] = np.uint8(math.copysign(math.log1p(255 * abs(x)), x) * scale + 128.0)
    return out


@fast
def frame_features(audio: Array, frame: int) -> tuple[Array, Array]:
    """Return level and zero crossings by frame."""
    n = audio.size // frame
    level, crossings = np.empty(n, np.float32), np.empty(n, np.int64)
    bits = audio.view(np.int32)
    for i in range(n):
        x, b = audio[i * frame : (i + 1) * frame], bits[i * frame : (i + 1) * frame]
        ss, count = F(0), 0
        for j in range(frame):
            ss += x[j] * x[j]
        for j in range(frame - 1):
            count += (b[j] ^ b[j + 1]) < 0
        level[i], crossings[i] = F(20) * math.log10(math.sqrt(ss / F(frame)) + F(1e-10)), count
    return level, crossings


@fast
def moving_average(x: Array, window: int) -> Array:
    """Smooth with a sliding sum."""
    out = np.empty(x.size - window + 1)
    total, ahead = x[:window].sum(), x[window:]
    out[0] = total / window
    for i in range(ahead.size):
        total += ahead[i] - x[i]
        out[i + 1] = total / window
    return out


@fast
def find_peaks(x: Array, height: float) -> Array:
    """Mark local maxima."""
    out = np.empty(x.size, np.bool_)
    out[0] = out[-1] = False
    for i in range(x.size - 2):
        v = x[i + 1]
        out[i + 1] = (v > x[i]) & (v >= x[i + 2]) & (v > F(height))
    return out


@numba.njit(error_model="numpy", fastmath=True, inline="always")
def _mean_and_error(x: Array, i: int) -> tuple[float, float]:
    """Return the mean of row i and its squared standard error."""
    n = x.shape[1]
    mean = ss = 0.0
    for j in range(n):
        mean += x[i, j]
    mean /= n
    for j in range(n):
        ss += (x[i, j] - mean) ** 2
    return mean, ss / (n * (n - 1))


@fast
def welch_t(a: Array, b: Array) -> tuple[Array, Array]:
    """Return Welch's t and degrees of freedom."""
    t, dof = np.empty(len(a)), np.empty(len(a))
    for i in range(len(a)):
        ma, va = _mean_and_error(a, i)
        mb, vb = _mean_and_error(b, i)
        t[i] = (ma - mb) / math.sqrt(va + vb)
        dof[i] = (va + vb) ** 2 / (va * va / (a.shape[1] - 1) + vb * vb / (b.shape[1] - 1))
    return t, dof


@fast
def poisson_loglik(counts: Array, rate: Array) -> Array:
    """Return each row's log-likelihood."""
    out = np.empty(len(counts))
    for i in range(len(counts)):
        total = 0.0
        for j in range(counts.shape[1]):
            k, r = counts[i, j], rate[i, j]
            total += (k * math.log(r) if k else 0.0) - r - math.lgamma(k + 1.0)
        out[i] = total
    return out


@fast
def mixture_posterior(x: Array, mu: Array, sigma: Array, weight: Array) -> Array:
    """Return mixture responsibilities."""
    out = np.empty((x.size, mu.size))
    inv, amplitude = 1 / sigma, weight / (sigma * math.sqrt(2 * math.pi))
    for i in range(x.size):
        total = 0.0
        for k in range(mu.size):
            z = (x[i] - mu[k]) * inv[k]
            d = amplitude[k] * math.exp(-0.5 * z * z)
            out[i, k] = d
            total += d
        scale = 1 / total
        for k in range(mu.size):
            out[i, k] *= scale
    return out


@exact
def ct_window(stored: Array, slope: float, intercept: float, level: float, width: float) -> Array:
    """Window CT values."""
    x = stored.ravel()
    out = np.empty(x.size, np.uint8)
    lo, hi = level - width / 2, level + width / 2
    for i in range(x.size):
        out[i] = np.uint8((min(max(x[i] * slope + intercept, lo), hi) - lo) / width * 255)
    return out.reshape(stored.shape)


@fast
def read_quality(bases: Array, quals: Array) -> tuple[Array, Array]:
    """Return GC fraction and expected errors."""
    n, m = bases.shape
    table = 10.0 ** (-np.arange(94) / 10)
    gc, errors = np.empty(n), np.empty(n)
    for i in range(n):
        count, total = 0, 0.0
        for j in range(m):
            count += (bases[i, j] == 71) | (bases[i, j] == 67)
        for j in range(m):
            total += table[np.uint8(quals[i, j] - 33)]
        gc[i], errors[i] = count / m, total
    return gc, errors


@fast
def egfr(creatinine: Array, age: Array, female: Array) -> Array:
    """Estimate filtration rate."""
    out = np.empty_like(creatinine)
    for i in range(out.size):
        kappa, alpha, scale = (0.7, -0.241, 142 * 1.012) if female[i] else (0.9, -0.302, 142.0)
        ratio = creatinine[i] / kappa
        power = alpha if ratio < 1 else -1.2
        out[i] = scale * math.exp(power * math.log(ratio) + age[i] * math.log(0.9938))
    return out


@fast
def dice_per_slice(prob: Array, labels: Array, organ: int) -> Array:
    """Return each slice's Dice overlap."""
    out = np.empty(len(prob))
    for k in range(len(prob)):
        p, lab = prob[k].ravel(), labels[k].ravel()
        both = total = 0
        for i in range(p.size):
            pred, truth = p[i] > F(0.5), lab[i] == organ
            both += pred & truth
            total += int(pred) + int(truth)
        out[k] = (2.0 * both + 1) / (total + 1)
    return out
