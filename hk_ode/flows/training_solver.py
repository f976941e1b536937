"""The default solver for Hutchinson's estimate, used when no solver or tolerance is given."""

import dataclasses
import math
from typing import Any

from .._solvers import Adams, Dopri5

# A loss is a mean over rows, so the root mean square of their errors decides its accuracy. With
# this tolerance for it, the gradient is as accurate as in other libraries at their usual 1e-5. On
# an easy field those gain from their higher order, which the minimum number of steps makes up for.
_RMS_TOLERANCE, _MIN_STEPS = 2e-4, 28
_TOLERANCE = 1e-1  # For each single entry, and at most for gradient control.
# A row that crosses a narrow feature of the field has a large derivative there, most of which
# cancels afterwards, while its error remains. So the tolerance of a short step shrinks in
# proportion to its length, down to this value.
_TIGHTEST = 1e-6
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
        adams = Adams(checkpoints=_CHECKPOINTS)
        multistep = adams._method(functions, options)
        # The default `rtol` is looser still for a field of low precision.
        rms_tolerance = max(_RMS_TOLERANCE, options.rtol)
        # Errors from rounding or from jumps shrink no faster than the step, so tightening would not
        # help. Jumps are expected wherever the check for steep functions is off.
        tightest = max(_TIGHTEST, 8 * options.field_eps) if options.checks_steepness else math.inf
        divisor = max(rms_tolerance / tightest, 1)
        # Allow as many evaluations as `mxstep` steps of Dopri5 would take, and the extra steps that
        # the divisor can require.
        steps = options.mxstep * method.traits.evals * divisor ** (1 / multistep.traits.order)
        options = options._replace(
            rtol=_TOLERANCE,
            atol=(_TOLERANCE,) * len(options.atol),
            rms_factor=rms_tolerance / _TOLERANCE,
            max_short_step_divisor=divisor,
            scaled_entries=options.leaf_sizes[0],
            min_steps=_MIN_STEPS,
            mxstep=min(int(steps) + 2 * _MIN_STEPS, 2**29),
        )
        for_derivatives = adams._problem(multistep, functions, options)
        return dataclasses.replace(problem, for_derivatives=for_derivatives)
