"""The coefficients of Rodas5P (Steinebach, BIT Numerical Mathematics 63, 2023).

With the Jacobian `J` and `G = M - gamma h J`, stage `i` of the published method solves

    G z[i] = f(y + gamma h A[i] . z, t + c[i] h) + gamma alpha[i] h df/dt + gamma M C[i] . z

For a constant field, `z[i] = alpha[i] z[0]`. The coefficients are large, so in float32 their
rounding would put a bias of 1e-5 into every step. The stages here are therefore `w[0] = z[0]` and
the deviations `w[i] = z[i] - alpha[i] z[0]`, which vanish with the step:

    G w[0] = f(y, t) + gamma h df/dt
    G w[i] = f(y + h a[i] . w, t + c[i] h) - f(y, t) + lead[i] (M w[0] - f(y, t)) + M mix[i] . w

One more stage of that form measures the defect of the interpolant inside the step. The published
error estimate lacks this check, so it accepts arbitrarily long steps while a stiff entry follows
its forcing.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from .tableaux import Tableau, lower_triangle

GAMMA = 0.21193756319429014

# fmt: off
_A = lower_triangle([
    [3.0],
    [2.849394379747939, 0.45842242204463923],
    [-6.954028509809101, 2.489845061869568, -10.358996098473584],
    [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
    [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
     0.030198172008377946],
    [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
     0.030198172008377946, 1.0],
    [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
     0.030198172008377946, 1.0, 1.0],
])
_C = lower_triangle([
    [-14.155112264123755],
    [-17.97296035885952, -2.859693295451294],
    [147.12150275711716, -1.41221402718213, 71.68940251302358],
    [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
    [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471],
    [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662],
    [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627],
])
# A fraction s through a step, the state is (1 - s) y0 + s (y1 + (1 - s) (q1 + s (q2 + s q3))),
# where q = gamma h H z.
_H = np.array([
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
])
# fmt: on

_CHECKED = 0.6  # The fraction of the step at which the defect is measured.


class Coefficients(NamedTuple):
    """Each row has a weight for every stage. The last stage measures the defect."""

    a: np.ndarray
    c: np.ndarray
    lead: np.ndarray
    mix: np.ndarray
    dense: np.ndarray  # As in `Tableau`, so its first row gives the end of the step.

    def without_jacobian(self) -> Tableau:
        """Returns the explicit method to which this one reduces when `J` is 0."""
        count = len(self.c)
        of_slopes = np.eye(count) - np.outer(np.arange(count) > 0, np.eye(count)[0])
        stages = np.linalg.solve(np.eye(count) - self.mix, of_slopes)
        dense = self.dense @ stages
        return Tableau(5, self.a @ stages, dense[0], self.c, GAMMA * stages[-2], dense)


def slope_weights(fraction: float) -> np.ndarray:
    """Returns the weights of the rows of `dense` in the interpolant's slope at this `fraction`."""
    return np.array(
        [-(Polynomial([1, -1]) * Polynomial.basis(n)).deriv()(1 - fraction) for n in range(4)]
    )


def _coefficients() -> Coefficients:
    alpha = np.linalg.solve(np.eye(len(_C)) - GAMMA * _C, np.ones(len(_C)))

    def of_deviations(rows: np.ndarray) -> np.ndarray:
        rows = np.column_stack([rows @ alpha, rows[:, 1:], np.zeros(len(rows))])
        return np.where(abs(rows) < 1e-12, 0, GAMMA * rows)

    # These are the bracket's terms (1 - s) q1, (1 - s) s q2 and (1 - s) s^2 q3, in powers of 1 - s.
    powers = np.array([[1, 1, 1], [0, -1, -2], [0, 0, 1]])
    dense = of_deviations(np.vstack([_A[-1] + np.eye(len(_A))[-1], powers @ _H]))
    increment = _CHECKED * (1 - _CHECKED) ** np.arange(4) @ dense
    slope = slope_weights(_CHECKED) @ dense
    a, mix = np.vstack([of_deviations(_A), increment]), np.vstack([of_deviations(_C), -slope])
    lead, mix[:, 0] = mix[:, 0].copy(), 0
    return Coefficients(a, a[:, 0].round(13), lead, mix, dense)


RODAS5P = _coefficients()
