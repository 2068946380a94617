"""The shapes as formulas, fitted as the paper does: by Nelder-Mead."""

import numpy as np
from scipy.optimize import minimize

FORMULAS = {
    3: lambda t, a, b, c: a * abs(b) ** t + c,
    4: lambda t, a, b, c: a * np.sin(t + b) + c,
    5: lambda t, a, b, c: np.where(t < c, a + b * t, a + 2 * b * c - b * t),
    6: lambda t, a, b, c: a + b * np.minimum(np.minimum(t, t[-1] - t), (t[-1] - c) / 2),
}


def error(index, t, y, parameters):
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(((y - FORMULAS[index](t, *parameters)) ** 2).sum(), nan=np.inf))


def guess(index, t, y):
    slope = (y[len(y) // 2] - y[0]) / t[len(y) // 2]
    return {3: [y[0] - y[-1], 0.8, y[-1]], 4: [y.std(), 0.5, y.mean()]}.get(
        index, [y[0], slope, t[-1] / 2]
    )


def nelder_mead(index, t, y, start):
    return minimize(lambda p: error(index, t, y, p), start, method="Nelder-Mead").fun
