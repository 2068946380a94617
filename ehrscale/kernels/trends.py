"""Six shapes fitted to short series by least squares (after Olszewski 2001).

| Shape | Curve, where T is the last t |
|---|---|
| constant | a |
| linear | a t + b |
| exponential | a b**t + c |
| sinusoidal | a sin(t + b) + c |
| triangular | a + b t up to t = c, and then down as steeply |
| trapezoidal | a + b min(t, T - t, (T - c) / 2) |

Times `t` are whole numbers from 0, and values `y` are centred, so a fit is known by the sum of
squares that it explains. Each solver returns that sum and the shape's a, b and c. Names such as
`x`, `xx` and `xy` are sums over the points: of x, of its square, and of its product with y.
"""

import numpy as np

from ehrscale.kernels.cells import FLOAT32_MAX
from ehrscale.kernels.jit import Array, inlined, kernel
from ehrscale.kernels.series import Series
from ehrscale.kernels.words import ROUNDING

SHAPES = ("constant", "linear", "exponential", "sinusoidal", "triangular", "trapezoidal")
_CONSTANT, _LINEAR, _EXPONENTIAL, _SINUSOIDAL, _TRIANGULAR = range(5)
_SHAPE_COUNT = len(SHAPES)
# The columns of a table of fits, and by shape the one that holds its offset.
_ERROR, _A, _B, _C = range(4)
_OFFSET = (_A, _B, _C, _C, _A, _A)
Fit = tuple[float, float, float, float]

_RATES = 32  # An exponential is scanned at this many rates of each sign.
_GRIDS_CACHED = 256  # The rates for a series depend on its span, and are kept for shorter ones.
# The rows of the scan: the regressor, and the first of three sums (x, xx, xy) for each sign.
_REGRESSOR, _FALLING, _RISING = 0, 1, 4
_MOST_GROWTH = 70  # Past e to this power, the start of a rise would be 0 in float32.
_GOLDEN = 0.3819660112501051


@kernel
def find_trends(
    series: Series, step: int, steps: int, local: bool, whole: bool, allowed: Array, bic: bool
) -> tuple[Array, Array, Array]:
    """Find the best shape for each step of each series, and for the means of its steps.

    Args:
        series: The series. None is older than `steps` steps.
        step: The length of a step, in microseconds.
        steps: The number of steps.
        local: Whether each step's values are fitted.
        whole: Whether the steps' means are fitted.
        allowed: A flag for each of `SHAPES`.
        bic: Whether to choose by BIC, or else by squared error.

    Returns:
        Each fit's series; its window, which is its step counted from the nearest, with the means'
        fit after all the local ones; and four rows of values: a, b, c and the shape, from 1.
    """
    capacity = len(series.row) + (len(series.value) if local else 0)
    of_series = np.empty(capacity, np.int32)
    window = np.empty(capacity, np.int32)
    out = np.empty((4, capacity), np.float32)
    longest = np.append(np.diff(series.edges), 1).max()
    local_times = np.arange(longest)
    mean_times = np.empty(steps, np.int64)
    means = np.empty(steps)
    grids, scan, centred = make_scratch(longest)
    fits = np.empty((_SHAPE_COUNT, 4))
    n = 0
    for number in range(len(series.row)):
        start, end = series.edges[number], series.edges[number + 1]
        oldest_step = series.age[start] // step
        filled = 0
        while start < end:
            this_step = series.age[start] // step
            stop = start + 1
            while stop < end and series.age[stop] >= this_step * step:
                stop += 1
            values = series.value[start:stop]
            mean_times[filled], means[filled] = oldest_step - this_step, values.mean()
            filled += 1
            start = stop
            if local:
                fit_shapes(local_times[: len(values)], values, allowed, grids, scan, centred, fits)
                of_series[n], window[n] = number, this_step
                _write_best(values, len(values) - 1, fits, bic, out, n)
                n += 1
        if whole:
            fit_shapes(mean_times[:filled], means[:filled], allowed, grids, scan, centred, fits)
            of_series[n], window[n] = number, steps if local else 0
            _write_best(means[:filled], mean_times[filled - 1], fits, bic, out, n)
            n += 1
    return of_series[:n], window[:n], out[:, :n].copy()


@kernel
def make_scratch(longest: int) -> tuple[Array, Array, Array]:
    """Allocate the working memory of `fit_shapes`, which many calls can share.

    Args:
        longest: The most values in a series.

    Returns:
        Its arguments `grids`, `scan` and `centred`.
    """
    return np.zeros((_GRIDS_CACHED, 2 * _RATES + 1)), np.empty((8, _RATES)), np.empty(longest)


@kernel
def fit_shapes(
    t: Array, values: Array, allowed: Array, grids: Array, scan: Array, centred: Array, fits: Array
) -> None:
    """Fit every shape to one series. A line needs two points, and the later shapes four.

    Args:
        t: Whole numbers that ascend from 0.
        values: One for each time.
        allowed: A flag for each of `SHAPES`. The constant is always fitted.
        grids: From `make_scratch`: the exponential's rates, by the span of a series.
        scan: From `make_scratch`: the sums at each rate.
        centred: From `make_scratch`: room for the values less their mean.
        fits: Filled with a row for each shape: its squared error, a, b and c. The error of a shape
            that is not tried is infinite.
    """
    n = len(t)
    mean = values.mean()
    total = 0.0
    for i in range(n):
        centred[i] = values[i] - mean
        total += centred[i] ** 2
    fits[:, _ERROR] = np.inf
    fits[_CONSTANT, _ERROR] = total
    fits[_CONSTANT, _A], fits[_CONSTANT, _B], fits[_CONSTANT, _C] = mean, 0.0, 0.0
    y = centred[:n]
    for shape in range(_LINEAR, _SHAPE_COUNT if n >= 4 else min(n, 2)):
        if not allowed[shape] or total == 0:
            continue
        if shape == _LINEAR:
            explained, a, b, c = _linear(t, y)
        elif shape == _EXPONENTIAL:
            explained, a, b, c = _exponential(t, y, total, grids, scan)
        elif shape == _SINUSOIDAL:
            explained, a, b, c = _sinusoidal(t, y)
        elif shape == _TRIANGULAR:
            explained, a, b, c = _triangular(t, y, total)
        else:
            explained, a, b, c = _trapezoidal(t, y, total)
        fits[shape, _ERROR] = max(total - explained, 0.0)
        fits[shape, _A], fits[shape, _B], fits[shape, _C] = a, b, c
        fits[shape, _OFFSET[shape]] += mean


@inlined
def _write_best(values: Array, end: int, fits: Array, bic: bool, out: Array, entry: int) -> None:
    """Write the simplest shape that is as good as any, but for rounding; or that of least BIC."""
    n = len(values)
    largest = 0.0
    for value in values:
        largest = max(largest, abs(value))
    slack = 1e-9 * fits[_CONSTANT, _ERROR] + n * (ROUNDING * largest) ** 2
    least, best = np.inf, 0
    if bic:
        for shape in range(_SHAPE_COUNT):
            error = max(fits[shape, _ERROR], slack, 1e-300)
            parameters = min(shape + 1, 3)
            cost = n * np.log(error / n) + parameters * np.log(n)
            if cost < least - 1e-9:
                least, best = cost, shape
    else:
        for shape in range(_SHAPE_COUNT):
            least = min(least, fits[shape, _ERROR])
        while fits[best, _ERROR] > least + slack:
            best += 1
    if best == _EXPONENTIAL and end * np.log(fits[best, _B]) > _MOST_GROWTH:
        # The rise is flattened until `a` fits in float32, and keeps its last value.
        fits[best, _A] *= np.exp(end * np.log(fits[best, _B]) - _MOST_GROWTH)
        fits[best, _B] = np.exp(_MOST_GROWTH / end)
    for parameter in range(3):
        out[parameter, entry] = min(max(fits[best, _A + parameter], -FLOAT32_MAX), FLOAT32_MAX)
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
    """Regress on the sine (s) and the cosine (c) of t. Their weights give amplitude and phase."""
    n = len(t)
    s = c = ss = cc = sc = sy = cy = 0.0
    sine, cosine = 0.0, 1.0
    angle = 0
    for i in range(n):
        for _ in range(t[i] - angle):  # Turning by one step is cheaper than a sine.
            sine, cosine = (
                sine * np.cos(1) + cosine * np.sin(1),
                cosine * np.cos(1) - sine * np.sin(1),
            )
        angle = t[i]
        s, c = s + sine, c + cosine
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
    n = len(t)
    all_t = all_tt = all_ty = 0.0
    for i in range(n):
        all_t, all_tt, all_ty = all_t + t[i], all_tt + t[i] * t[i], all_ty + t[i] * y[i]
    best = (-1.0, 0.0, 0.0, 0.0)
    left_t = left_ty = left_y = 0.0
    for i in range(n):
        left_t, left_ty, left_y = left_t + t[i], left_ty + t[i] * y[i], left_y + y[i]
        left, right = i + 1, n - i - 1
        right_t, right_ty = all_t - left_t, all_ty - left_ty
        # A peak at this point. To its right, the regressor is t mirrored in it.
        c = float(t[i])
        x = left_t + 2 * c * right - right_t
        xx = all_tt + 4 * c * (c * right - right_t)
        explained, b, a = _regress(n, x, xx, left_ty - 2 * c * left_y - right_ty)
        if explained > best[0] + 1e-12 * total:
            best = explained, a, b, c
        if right:
            # A peak before the next point. The sides have opposite slopes and free intercepts.
            spread = all_tt - left_t * left_t / left - right_t * right_t / right
            b = (left_ty - left_t * left_y / left - right_ty - right_t * left_y / right) / spread
            a = (left_y - b * left_t) / left
            c = ((b * right_t - left_y) / right - a) / (2 * b)
            explained = left_y * left_y * (1 / left + 1 / right) + b * b * spread
            if t[i] < c < t[i + 1] and explained > best[0] + 1e-12 * total:
                best = explained, a, b, c
    return best


@kernel
def _trapezoidal(t: Array, y: Array, total: float) -> Fit:
    """Points join the slopes from both ends inwards. The plateau starts at one, or between two."""
    n, end = len(t), t[-1]
    first, last = 0, n - 1
    best = (0.0, 0.0, 0.0, float(end))
    x = xx = xy = sloped_y = 0.0
    for sloped in range(1, n + 1):
        # The regressor u is a point's distance from the nearer end.
        if t[first] <= end - t[last]:
            u, value = float(t[first]), y[first]
            first += 1
        else:
            u, value = float(end - t[last]), y[last]
            last -= 1
        x, xx, xy, sloped_y = x + u, xx + u * u, xy + u * value, sloped_y + value
        flat = n - sloped
        explained, b, a = _regress(n, x + flat * u, xx + flat * u * u, xy - u * sloped_y)
        if explained > best[0] + 1e-12 * total:
            best = explained, a, b, end - 2 * u
        if flat:
            explained, b, a = _regress(sloped, x, xx, xy - x * sloped_y / sloped)
            explained += sloped_y * sloped_y * (1 / sloped + 1 / flat)
            a += sloped_y / sloped
            corner = (-sloped_y / flat - a) / b
            if u < corner < min(t[first], end - t[last]) and explained > best[0] + 1e-12 * total:
                best = explained, a, b, end - 2 * corner
    return best


@kernel
def _exponential(t: Array, y: Array, total: float, grids: Array, scan: Array) -> Fit:
    """For a given rate the rest is a regression. Scan the rates, and refine each likely peak."""
    n, end = len(t), t[-1]
    least_gap = t[1]
    for i in range(2, n):
        least_gap = min(least_gap, t[i] - t[i - 1])
    # A grid holds the rates, then expm1(-rate) of each, and last the gap that it was made for.
    grid = grids[end if end < _GRIDS_CACHED else 0]
    if end >= _GRIDS_CACHED or grid[-1] != least_gap:
        grid[-1] = least_gap
        reach = np.arcsinh(min(20 * end / least_gap, 600))
        for lane in range(_RATES):
            grid[lane] = np.sinh((2 * lane + 1) / (2 * _RATES - 1) * reach) / end
            grid[_RATES + lane] = np.expm1(-grid[lane])
    # All rates go at once. The regressor is expm1(-rate * distance), where the distance is from
    # the first point for a falling curve, and from the last for a rising one.
    scan[:] = 0
    from_start, from_end = 0, n - 1
    for distance in range(end + 1):
        if t[from_start] == distance:
            _add_point(scan, _FALLING, y[from_start])
            from_start += 1
        if end - t[from_end] == distance:
            _add_point(scan, _RISING, y[from_end])
            from_end -= 1
        for lane in range(_RATES):
            scan[_REGRESSOR, lane] += (scan[_REGRESSOR, lane] + 1) * grid[_RATES + lane]
    # What each rate explains replaces the first of its sums.
    for row in (_FALLING, _RISING):
        for lane in range(_RATES):
            spread = scan[row + 1, lane] - scan[row, lane] ** 2 / n
            scan[row, lane] = scan[row + 2, lane] ** 2 / spread
    top = 0.0
    for lane in range(_RATES):
        top = max(top, scan[_FALLING, lane], scan[_RISING, lane])
    most_explained = best_rate = -1.0
    for position in range(2 * _RATES):
        rate, at_rate = _scanned(scan, grid, position)
        lower, at_lower = _scanned(scan, grid, position - 1)
        higher, at_higher = _scanned(scan, grid, position + 1)
        if at_rate >= max(at_lower, at_higher, top - 0.02 * total):
            refined, explained = _brent(t, y, lower, rate, higher, at_rate)
            if explained > most_explained:
                most_explained, best_rate = explained, refined
    explained, slope, intercept = _regress_at_rate(t, y, best_rate)
    return explained, slope * np.exp(-max(best_rate, 0) * end), np.exp(best_rate), intercept - slope


@inlined
def _add_point(scan: Array, row: int, value: float) -> None:
    for lane in range(_RATES):
        x = scan[_REGRESSOR, lane]
        scan[row, lane] += x
        scan[row + 1, lane] += x * x
        scan[row + 2, lane] += x * value


@inlined
def _scanned(scan: Array, grid: Array, position: int) -> tuple[float, float]:
    """The rate at a position among those of both signs, ascending, and what it explains."""
    position = min(max(position, 0), 2 * _RATES - 1)
    if position < _RATES:
        return -grid[_RATES - 1 - position], scan[_FALLING, _RATES - 1 - position]
    return grid[position - _RATES], scan[_RISING, position - _RATES]


@inlined
def _regress_at_rate(t: Array, y: Array, rate: float) -> tuple[float, float, float]:
    """The scan's regression at any one rate. It starts at the curve's high end, so it decays."""
    n = len(t)
    change = np.expm1(-max(abs(rate), 1e-12))
    regressor = x = xx = xy = 0.0
    time = t[-1] if rate > 0 else 0
    for point in range(n):
        i = np.uint64(n - 1 - point if rate > 0 else point)
        for _ in range(abs(t[i] - time)):
            regressor = regressor * (1 + change) + change
        time = t[i]
        x, xx, xy = x + regressor, xx + regressor * regressor, xy + regressor * y[i]
    return _regress(n, x, xx, xy)


@inlined
def _brent(
    t: Array, y: Array, low: float, best: float, high: float, at_best: float
) -> tuple[float, float]:
    """Brent's search for the rate that explains most: parabolas, or else golden sections.

    `best`, `second` and `third` are the leading rates so far, and `at_best` and its like are what
    they explain.
    """
    second = third = best
    at_second = at_third = at_best
    move = earlier_move = 0.0
    for _ in range(60):
        middle = (low + high) / 2
        tolerance = 1e-6 * abs(best) + 1e-7 / t[-1]
        if abs(best - middle) <= 2 * tolerance - (high - low) / 2:
            break
        r, q = (best - second) * (at_best - at_third), (best - third) * (at_best - at_second)
        jump = ((best - second) * r - (best - third) * q) / (2 * (q - r))
        if abs(jump) < abs(earlier_move) / 2 and low < best + jump < high:
            earlier_move, move = move, jump
            if min(best + jump - low, high - best - jump) < 2 * tolerance:
                move = np.copysign(tolerance, middle - best)
        else:
            earlier_move = (low if best >= middle else high) - best
            move = _GOLDEN * earlier_move
        tried = best + (move if abs(move) >= tolerance else np.copysign(tolerance, move))
        at_tried = _regress_at_rate(t, y, tried)[0]
        if at_tried > at_best:
            low, high = (best, high) if tried >= best else (low, best)
            third, at_third = second, at_second
            second, at_second = best, at_best
            best, at_best = tried, at_tried
        else:
            low, high = (tried, high) if tried < best else (low, tried)
            if at_tried >= at_second or second == best:
                third, at_third = second, at_second
                second, at_second = tried, at_tried
            elif at_tried >= at_third or third in (best, second):
                third, at_third = tried, at_tried
    return best, at_best
