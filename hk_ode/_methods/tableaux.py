"""Butcher tableaux of the explicit Runge-Kutta methods."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import Polynomial

Row = Sequence[float]


@dataclass(frozen=True, eq=False)
class Tableau:
    """Stage `i` is `k[i] = f(y + h a[i] . k, t + h c[i])`, and a step ends at `y + h b . k`.

    Its error estimate is `h error . k`; `error` is empty for a method without one.

    A fraction `x` of the way through a step, the state is `y + x h w . k`, where `w` is the
    polynomial in `1 - x` whose coefficients are the rows of `dense`, or of `basis @ dense`. That
    product has large entries, so its factors are applied in turn, which loses fewer digits.
    """

    order: int
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    error: np.ndarray
    dense: np.ndarray
    basis: np.ndarray | None = None

    @property
    def end_stage(self) -> int | None:
        """The stage that evaluates the field at the step's end, if any.

        Any later stages serve dense output.
        """
        return next((i for i, row in enumerate(self.a) if np.array_equal(row, self.b)), None)

    def rounded(self, dtype: np.dtype) -> "Tableau":
        """Returns this tableau with `a`, `b` and `c` rounded to `dtype`, preserving their moments.

        Plain rounding violates the conditions of orders 1 to 3 by the rounding error of the largest
        weight. That error is the same in every step, so with large weights it soon exceeds any
        tolerance.
        """
        if dtype == self.a.dtype:
            return self
        c = self.c.astype(dtype).astype(float)

        def row(weights: np.ndarray, total: float) -> np.ndarray:
            return _rounded(weights, c, [total, weights @ self.c, weights @ self.c**2], dtype)

        return replace(self, a=np.array(list(map(row, self.a, c))), b=row(self.b, 1), c=c)


def _rounded(weights: np.ndarray, nodes: np.ndarray, moments: Row, dtype: np.dtype) -> np.ndarray:
    """Rounds the largest weight first. The remaining weights then restore the `moments`."""
    weights, order = weights.copy(), np.argsort(-np.abs(weights))[: np.count_nonzero(weights)]
    for done, i in enumerate(order):
        rest = order[done:]
        powers = nodes ** np.arange(min(len(rest), len(moments)))[:, None]
        errors = moments[: len(powers)] - powers @ weights
        # Weights at nearly equal nodes could keep the higher moments only by large changes.
        weights[rest] += np.linalg.lstsq(powers[:, rest], errors, 1e-3)[0]
        weights[i] = weights[i].astype(dtype)
    return weights


def lower_triangle(rows: Sequence[Row]) -> np.ndarray:
    """Returns the square matrix with these rows below its diagonal."""
    return np.array([[*row, *[0] * (len(rows) + 1 - len(row))] for row in [(), *rows]], float)


def hermite_basis(size: int) -> np.ndarray:
    """Returns a basis whose column n has n factors, alternately 1 - x and x.

    The first three columns give the cubic Hermite interpolant.
    """
    rest, basis = Polynomial([0, 1]), np.zeros((size, size))
    for n in range(size):
        basis[: n + 1, n] = (rest ** ((n + 1) // 2) * (1 - rest) ** (n // 2)).coef
    return basis


def _factored(tableau: Tableau) -> Tableau:
    """Returns the same method in a basis in which its large dense weights act only mid-step."""
    basis = hermite_basis(len(tableau.dense))
    dense = np.linalg.solve(basis, tableau.dense)
    return replace(tableau, dense=np.where(abs(dense) < 1e-12, 0, dense), basis=basis)


def _tableau(
    order: int, a: Sequence[Row], b: Row, error: Row = (), dense: Sequence[Row] = ()
) -> Tableau:
    """Builds a tableau from coefficients as they are published.

    `a` has the rows below the diagonal. With `error`, the stage at the step's end is added to them.
    `dense` has, for each stage, the coefficients of x, x^2 and so on in its weight.
    """
    if error:
        a, b = [*a, b], [*b, 0]
    matrix = lower_triangle(a)
    shifted = [Polynomial(row)(Polynomial([1, -1])).coef for row in dense]
    weights = np.zeros((max(map(len, shifted), default=1), len(b)))
    for stage, column in enumerate(shifted):
        weights[: len(column), stage] = column
    weights[0] = b
    return Tableau(order, matrix, weights[0], matrix.sum(1), np.array(error), weights)


EULER = _tableau(1, [], [1])

MIDPOINT = _tableau(2, [[1 / 2]], [0, 1], dense=[[1, -1], [0, 1]])

# Its interpolant has order 3, which is enough for an event to keep the order of the solve.
RK4 = _tableau(
    order=4,
    a=[[1 / 2], [0, 1 / 2], [0, 0, 1]],
    b=[1 / 6, 1 / 3, 1 / 3, 1 / 6],
    dense=[[1, -3 / 2, 2 / 3], [0, 1, -2 / 3], [0, 1, -2 / 3], [0, -1 / 2, 2 / 3]],
)

# Bogacki and Shampine (1989), with cubic Hermite interpolation.
BOSH3 = _tableau(
    order=3,
    a=[[1 / 2], [0, 3 / 4]],
    b=[2 / 9, 1 / 3, 4 / 9],
    error=[-5 / 72, 1 / 12, 1 / 9, -1 / 8],
    dense=[[1, -4 / 3, 5 / 9], [0, 1, -2 / 3], [0, 4 / 3, -8 / 9], [0, -1, 1]],
)

# Dormand and Prince (1980). The error weights and the interpolant are those of Shampine (1986), so
# a tolerance means what it does in JAX's own solver.
DOPRI5 = _tableau(
    order=5,
    a=[
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    ],
    b=[35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    error=[71 / 86400, 0, -142 / 50085, 71 / 2880, -5751 / 169600, 44 / 1575, -1 / 60],
    dense=[
        [1, -8048581381 / 2820520608, 8663915743 / 2820520608, -12715105075 / 11282082432],
        [0],
        [0, 131558114200 / 32700410799, -68118460800 / 10900136933, 87487479700 / 32700410799],
        [0, -1754552775 / 470086768, 14199869525 / 1410260304, -10690763975 / 1880347072],
        [0, 127303824393 / 49829197408, -318862633887 / 49829197408, 701980252875 / 199316789632],
        [0, -282668133 / 205662961, 2019193451 / 616988883, -1453857185 / 822651844],
        [0, 40617522 / 29380423, -110615467 / 29380423, 69997945 / 29380423],
    ],
)

# Tsitouras (2011).
# fmt: off
TSIT5 = _factored(_tableau(
    order=5,
    a=[
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383],
    ],
    b=[0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
       2.324710524099774],
    error=[0.001780011052225777, 0.0008164344596567469, -0.007880878010261995, 0.1447110071732629,
           -0.5823571654525552, 0.45808210592918697, -1 / 66],
    dense=[
        [1, -2.763706197274826, 2.9132554618219126, -1.0530884977290216],
        [0, 0.1317, -0.2234, 0.1017],
        [0, 3.9302962368947516, -5.941033872131505, 2.490627285651253],
        [0, -12.411077166933676, 30.33818863028232, -16.548102889244902],
        [0, 37.50931341651104, -88.1789048947664, 47.37952196281928],
        [0, -27.896526289197286, 65.09189467479366, -34.87065786149661],
        [0, 1.5, -4, 2.5],
    ],
))
# fmt: on
