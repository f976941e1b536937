"""The solver of a flow whose density is Hutchinson's estimate, if it was given no options."""

import dataclasses
from typing import Any

from .._solvers import Adams, Dopri5

# Together these give the gradient about the error that other libraries have at their usual 1e-5.
# On an easy field those gain by their higher order, which the least number of steps makes up for.
_TOLERANCE, _LEAST_STEPS = 2e-3, 32
_CHECKPOINTS = 80  # Enough for a trained field. A step of Adams keeps little.


class TrainingSolver(Dopri5):
    """`Dopri5`, but a differentiated solve takes `Adams` at a looser tolerance.

    The noise of the probes in a gradient is far larger than the solver's error even then.
    """

    def _problem(self, method: Any, functions: Any, options: Any) -> Any:
        problem = super()._problem(method, functions, options)
        if options.resets:  # Adams would start again at each switch.
            return problem
        options = options._replace(
            rtol=_TOLERANCE,
            atol=(_TOLERANCE,) * len(options.atol),
            least_steps=_LEAST_STEPS,
            mxstep=min(options.mxstep * method.traits.evals, 2**29),  # As many evaluations.
        )
        adams = Adams(checkpoints=_CHECKPOINTS)
        for_derivatives = adams._problem(adams._method(functions, options), functions, options)
        return dataclasses.replace(problem, for_derivatives=for_derivatives)
