"""Six shapes fitted to short series by least squares (after Olszewski 2001).

Times are whole numbers from 0, and values are centred, so a fit is known by the sum of
squares that it explains. Each solver returns that sum and the shape's a, b and c.
"""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel
from ehrscale.kernels.series import Series
from ehrscale.kernels.windows import FLOAT32_MAX
from ehrscale.kernels.words import ROUNDING

SHAPES = ("constant", "linear", "exponential", "sinusoidal", "triangular", "trapezoidal")
Fit = tuple[float, float, float, float]

_RATES = 32  # Of each sign.
_SPANS_REMEMBERED = 256
_MOST_GROWTH = 70  # Past e to this power, the start of a rise would be 0 in float32.
_GOLDEN = 0.3819660112501051


@kernel
def find_trends(
    series: Series, step: int, steps: int, local: bool, whole: bool, allowed: Array, bic: bool
) -> tuple[Array, Array, Array]:
    """Each entry's series, its window (`steps` for the global trend), and a, b, c and shape."""
    room = len(series.value) * local + len(series.row)
    of_series, window = np.empty(room, np.int32), np.empty(room, np.int32)
    out, longest = np.empty((4, room), np.float32), np.append(np.diff(series.edges), 1).max()
    counting, times, means = np.arange(longest), np.empty(steps, np.int64), np.empty(steps)
    rates, lanes, centred = make_scratch(longest)
    fits, n = np.empty((6, 4)), 0
    for number in range(len(series.row)):
        start, end, filled = series.edges[number], series.edges[number + 1], 0
        oldest = series.age[start] // step
        while start < end:
            own, stop = series.age[start] // step, start + 1
            while stop < end and series.age[stop] >= own * step:
                stop += 1
            values = series.value[start:stop]
            times[filled], means[filled] = oldest - own, values.mean()
            filled, start = filled + 1, stop
            if local:
                fit_shapes(counting[: len(values)], values, allowed, rates, lanes, centred, fits)
                of_series[n], window[n] = number, own
                _write_best(values, len(values) - 1, fits, bic, out, n)
                n += 1
        if whole:
            fit_shapes(times[:filled], means[:filled], allowed, rates, lanes, centred, fits)
            of_series[n], window[n] = number, steps * local
            _write_best(means[:filled], times[filled - 1], fits, bic, out, n)
            n += 1
    return of_series[:n], window[:n], out[:, :n].copy()


@kernel
def make_scratch(longest: int) -> tuple[Array, Array, Array]:
    return np.zeros((_SPANS_REMEMBERED, 2 * _RATES + 1)), np.empty((8, _RATES)), np.empty(longest)


@kernel
def fit_shapes(
    t: Array, values: Array, allowed: Array, rates: Array, lanes: Array, centred: Array, fits: Array
) -> None:
    """Fill `fits` with each shape's error, a, b and c. The error of one not tried is infinite."""
    n, mean, total = len(t), values.mean(), 0.0
    for i in range(n):
        centred[i] = values[i] - mean
        total += centred[i] ** 2
    fits[:, 0] = np.inf
    fits[0, 0], fits[0, 1], fits[0, 2], fits[0, 3] = total, mean, 0.0, 0.0
    y = centred[:n]
    for shape in range(1, 6 if n >= 4 else min(n, 2)):
        if not allowed[shape] or total == 0:
            continue
        if shape == 1:
            explained, a, b, c = _linear(t, y)
        elif shape == 2:
            explained, a, b, c = _exponential(t, y, total, rates, lanes)
        elif shape == 3:
            explained, a, b, c = _sinusoidal(t, y)
        elif shape == 4:
            explained, a, b, c = _triangular(t, y, total)
        else:
            explained, a, b, c = _trapezoidal(t, y, total)
        fits[shape, 0], fits[shape, 1], fits[shape, 2], fits[shape, 3] = (
            max(total - explained, 0.0),
            a,
            b,
            c,
        )
        fits[shape, 2 if shape == 1 else 3 if shape < 4 else 1] += mean


@inlined
def _write_best(values: Array, end: int, fits: Array, bic: bool, out: Array, entry: int) -> None:
    """The simplest shape that is as good as any, but for rounding; or that of least BIC."""
    n, largest = len(values), 0.0
    for value in values:
        largest = max(largest, abs(value))
    slack, least, best = 1e-9 * fits[0, 0] + n * (ROUNDING * largest) ** 2, np.inf, 0
    if bic:
        for shape in range(6):
            cost = n * np.log(max(fits[shape, 0], slack, 1e-300) / n) + min(shape + 1, 3) * np.log(
                n
            )
            if cost < least - 1e-9:
                least, best = cost, shape
    else:
        for shape in range(6):
            least = min(least, fits[shape, 0])
        while fits[best, 0] > least + slack:
            best += 1
    if best == 2 and end * np.log(fits[2, 2]) > _MOST_GROWTH:
        fits[2, 1] *= np.exp(end * np.log(fits[2, 2]) - _MOST_GROWTH)
        fits[2, 2] = np.exp(_MOST_GROWTH / end)
    for parameter in range(3):
        out[parameter, entry] = min(max(fits[best, parameter + 1], -FLOAT32_MAX), FLOAT32_MAX)
    out[3, entry] = best + 1


@inlined
def _regress(n: int, x: float, xx: float, xy: float) -> tuple[float, float, float]:
    """What a regressor with these sums explains, its slope, and the intercept."""
    spread = xx - x * x / n
    slope = xy / spread if spread > 1e-12 * xx else 0.0
    return slope * xy, slope, -slope * x / n


@kernel
def _linear(t: Array, y: Array) -> Fit:
    x = xx = xy = 0.0
    for i in range(len(t)):
        x, xx, xy = x + t[i], xx + t[i] * t[i], xy + t[i] * y[i]
    explained, slope, intercept = _regress(len(t), x, xx, xy)
    return explained, slope, intercept, 0.0


@kernel
def _sinusoidal(t: Array, y: Array) -> Fit:
    n, s, c, ss, cc, sc, sy, cy = len(t), 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    sine, cosine, at = 0.0, 1.0, 0
    for i in range(n):
        for _ in range(t[i] - at):  # Turning by one step is cheaper than a sine.
            sine, cosine = (
                sine * np.cos(1) + cosine * np.sin(1),
                cosine * np.cos(1) - sine * np.sin(1),
            )
        at, s, c = t[i], s + sine, c + cosine
        ss, cc, sc = ss + sine * sine, cc + cosine * cosine, sc + sine * cosine
        sy, cy = sy + sine * y[i], cy + cosine * y[i]
    ss, cc, sc = ss - s * s / n, cc - c * c / n, sc - s * c / n
    determinant = ss * cc - sc * sc
    if not determinant > 0:
        return 0.0, 0.0, 0.0, 0.0
    p, q = (sy * cc - cy * sc) / determinant, (cy * ss - sy * sc) / determinant
    return p * sy + q * cy, np.hypot(p, q), np.arctan2(q, p), -(p * s + q * c) / n


@kernel
def _triangular(t: Array, y: Array, total: float) -> Fit:
    """The peak lies at a point, or where the lines through the two sides of a cut meet."""
    n, all_t, all_tt, all_ty = len(t), 0.0, 0.0, 0.0
    for i in range(n):
        all_t, all_tt, all_ty = all_t + t[i], all_tt + t[i] * t[i], all_ty + t[i] * y[i]
    best, lt, ltt, lty, ly = (-1.0, 0.0, 0.0, 0.0), 0.0, 0.0, 0.0, 0.0
    for i in range(n):
        lt, ltt, lty, ly = lt + t[i], ltt + t[i] * t[i], lty + t[i] * y[i], ly + y[i]
        left, right, rt, rty, c = i + 1, n - i - 1, all_t - lt, all_ty - lty, float(t[i])
        xx = all_tt + 4 * c * (c * right - rt)
        explained, b, a = _regress(n, lt + 2 * c * right - rt, xx, lty - 2 * c * ly - rty)
        if explained > best[0] + 1e-12 * total:
            best = explained, a, b, c
        if right:
            spread = all_tt - lt * lt / left - rt * rt / right
            b = (lty - lt * ly / left - rty - rt * ly / right) / spread
            a = (ly - b * lt) / left
            c = ((b * rt - ly) / right - a) / (2 * b)
            explained = ly * ly * (1 / left + 1 / right) + b * b * spread
            if t[i] < c < t[i + 1] and explained > best[0] + 1e-12 * total:
                best = explained, a, b, c
    return best


@kernel
def _trapezoidal(t: Array, y: Array, total: float) -> Fit:
    """Points are taken from both ends inwards. The plateau starts at one, or between two."""
    n, end, first, last = len(t), t[-1], 0, len(t) - 1
    best, x, xx, xy, low_y = (0.0, 0.0, 0.0, float(end)), 0.0, 0.0, 0.0, 0.0
    for low in range(1, n + 1):
        if t[first] <= end - t[last]:
            u, value, first = float(t[first]), y[first], first + 1
        else:
            u, value, last = float(end - t[last]), y[last], last - 1
        x, xx, xy, low_y, rest = x + u, xx + u * u, xy + u * value, low_y + value, n - low
        explained, b, a = _regress(n, x + rest * u, xx + rest * u * u, xy - u * low_y)
        if explained > best[0] + 1e-12 * total:
            best = explained, a, b, end - 2 * u
        if rest:
            explained, b, a = _regress(low, x, xx, xy - x * low_y / low)
            explained, a = explained + low_y * low_y * (1 / low + 1 / rest), a + low_y / low
            height = (-low_y / rest - a) / b
            if u < height < min(t[first], end - t[last]) and explained > best[0] + 1e-12 * total:
                best = explained, a, b, end - 2 * height
    return best


@kernel
def _exponential(t: Array, y: Array, total: float, rates: Array, lanes: Array) -> Fit:
    """For a given rate the rest is a regression. Scan the rates, and refine each likely peak."""
    n, end, gap = len(t), t[-1], t[1]
    for i in range(2, n):
        gap = min(gap, t[i] - t[i - 1])
    grid = rates[end if end < _SPANS_REMEMBERED else 0]
    if end >= _SPANS_REMEMBERED or grid[-1] != gap:
        reach, grid[-1] = np.arcsinh(min(20 * end / gap, 600)), gap
        for lane in range(_RATES):
            grid[lane] = np.sinh((2 * lane + 1) / (2 * _RATES - 1) * reach) / end
            grid[_RATES + lane] = np.expm1(-grid[lane])
    # All rates at once: row 0 is expm1(-rate * distance), and the sums of each sign follow.
    lanes[:] = 0
    rising, falling = n - 1, 0
    for distance in range(end + 1):
        if t[falling] == distance:
            _add_point(lanes, 1, y[falling])
            falling += 1
        if end - t[rising] == distance:
            _add_point(lanes, 4, y[rising])
            rising -= 1
        for lane in range(_RATES):
            lanes[0, lane] += (lanes[0, lane] + 1) * grid[_RATES + lane]
    top = 0.0
    for row in (1, 4):
        for lane in range(_RATES):
            spread = lanes[row + 1, lane] - lanes[row, lane] ** 2 / n
            lanes[row, lane] = lanes[row + 2, lane] ** 2 / spread
    for lane in range(_RATES):
        top = max(top, lanes[1, lane], lanes[4, lane])
    best = rate = -1.0
    for place in range(2 * _RATES):
        own, low, high = (
            _scanned(lanes, grid, place),
            _scanned(lanes, grid, place - 1),
            _scanned(lanes, grid, place + 1),
        )
        if own[1] >= max(low[1], high[1], top - 0.02 * total):
            found, explained = _brent(t, y, low[0], own[0], high[0], own[1])
            if explained > best:
                best, rate = explained, found
    explained, slope, intercept = _at_rate(t, y, rate)
    return explained, slope * np.exp(-max(rate, 0) * end), np.exp(rate), intercept - slope


@inlined
def _add_point(lanes: Array, row: int, value: float) -> None:
    for lane in range(_RATES):
        x = lanes[0, lane]
        lanes[row, lane] += x
        lanes[row + 1, lane] += x * x
        lanes[row + 2, lane] += x * value


@inlined
def _scanned(lanes: Array, grid: Array, place: int) -> tuple[float, float]:
    """The rate at a place on the whole grid, and what it explains."""
    place = min(max(place, 0), 2 * _RATES - 1)
    if place < _RATES:
        return -grid[_RATES - 1 - place], lanes[1, _RATES - 1 - place]
    return grid[place - _RATES], lanes[4, place - _RATES]


@inlined
def _at_rate(t: Array, y: Array, rate: float) -> tuple[float, float, float]:
    n, change = len(t), np.expm1(-max(abs(rate), 1e-12))
    value = x = xx = xy = 0.0
    at = t[-1] if rate > 0 else 0
    for place in range(n):
        i = np.uint64(n - 1 - place if rate > 0 else place)
        for _ in range(abs(t[i] - at)):
            value = value * (1 + change) + change
        at, x, xx, xy = t[i], x + value, xx + value * value, xy + value * y[i]
    return _regress(n, x, xx, xy)


@inlined
def _brent(
    t: Array, y: Array, low: float, best: float, high: float, merit: float
) -> tuple[float, float]:
    """Brent's search for the rate that explains most: parabolas, or else golden sections."""
    second = third = best
    second_merit = third_merit = merit
    move = earlier = 0.0
    for _ in range(60):
        middle, tolerance = (low + high) / 2, 1e-6 * abs(best) + 1e-7 / t[-1]
        if abs(best - middle) <= 2 * tolerance - (high - low) / 2:
            break
        r, q = (best - second) * (merit - third_merit), (best - third) * (merit - second_merit)
        jump = ((best - second) * r - (best - third) * q) / (2 * (q - r))
        if abs(jump) < abs(earlier) / 2 and low < best + jump < high:
            earlier, move = move, jump
            if min(best + jump - low, high - best - jump) < 2 * tolerance:
                move = np.copysign(tolerance, middle - best)
        else:
            earlier = (low if best >= middle else high) - best
            move = _GOLDEN * earlier
        tried = best + (move if abs(move) >= tolerance else np.copysign(tolerance, move))
        own = _at_rate(t, y, tried)[0]
        if own > merit:
            low, high = (best, high) if tried >= best else (low, best)
            third, third_merit, second, second_merit = second, second_merit, best, merit
            best, merit = tried, own
        else:
            low, high = (tried, high) if tried < best else (low, tried)
            if own >= second_merit or second == best:
                third, third_merit, second, second_merit = second, second_merit, tried, own
            elif own >= third_merit or third in (best, second):
                third, third_merit = tried, own
    return best, merit
