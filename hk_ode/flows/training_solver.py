"""The default solver for Hutchinson's estimate, used when no solver or tolerance is given."""

import dataclasses
from typing import Any

from .._solvers import Adams, Dopri5

# With these settings, the error of the gradient is about the same as in other libraries at their
# usual tolerance of 1e-5. On an easy field those libraries gain accuracy from their higher order,
# and the minimum number of steps compensates for that.
_TOLERANCE, _MIN_STEPS = 2e-3, 32
_CHECKPOINTS = 80  # Enough for a trained field. Each Adams checkpoint is small.


class TrainingSolver(Dopri5):
    """`Dopri5`, but a differentiated solve uses `Adams` at a looser tolerance.

    Even at that tolerance, the probes add far more noise to the gradient than the solver adds
    error.
    """

    def _problem(self, method: Any, functions: Any, options: Any) -> Any:
        problem = super()._problem(method, functions, options)
        if options.resets:  # Adams would have to restart at each switch.
            return problem
        options = options._replace(
            rtol=_TOLERANCE,
            atol=(_TOLERANCE,) * len(options.atol),
            min_steps=_MIN_STEPS,
            # Allow as many evaluations as `mxstep` steps of Dopri5 would take.
            mxstep=min(options.mxstep * method.traits.evals, 2**29),
        )
        adams = Adams(checkpoints=_CHECKPOINTS)
        for_derivatives = adams._problem(adams._method(functions, options), functions, options)
        return dataclasses.replace(problem, for_derivatives=for_derivatives)
