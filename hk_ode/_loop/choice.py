"""Chooses the loop for a problem, so that a solve without resets pays nothing for them."""

import jax

from .._solution import Result
from .._tracing.functions import Arrays
from .hybrid import HybridLoop
from .loop import Loop
from .problem import Arguments, Problem


def make_loop(problem: Problem, invariants: Arrays, times: jax.Array) -> Loop:
    return (HybridLoop if problem.resets else Loop)(problem, invariants, times)


def loop_of(problem: Problem, args: Arguments) -> Loop:
    return make_loop(problem, problem.lanes.precompute(problem.functions, args.consts), args.times)


def integrate(problem: Problem, args: Arguments) -> Result:
    """Solves, and keeps nothing for a gradient."""
    loop = loop_of(problem, args)
    return loop.run(loop.init(args.y0)).result
