"""The native solvers. Each runs a method and a step-size controller in the shared loop."""

import abc
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import ClassVar, get_args

from ._backends.base import Solver
from ._controllers.adaptive import Adaptive
from ._controllers.fixed import FixedSteps
from ._controllers.gradient_control import GradientControl
from ._inputs.numbers import check_count
from ._inputs.options import Norm, Options
from ._inputs.times import Times
from ._jax.graph import equations
from ._jax.shapes import known_or_large
from ._loop.problem import Arguments, Problem
from ._methods import tableaux
from ._methods.adams import PredictorCorrector
from ._methods.base import Method
from ._methods.dop853 import DOP853, Dop853
from ._methods.rosenbrock import Rosenbrock
from ._methods.runge_kutta import ExplicitRungeKutta
from ._methods.switching import Switching
from ._methods.tableaux import Tableau
from ._primitives import rules
from ._primitives.primitive import Operands
from ._solution import Result
from ._tracing.functions import Functions
from ._tracing.inspection import forward_derivatives

_LIGHT_ENTRIES, _LIGHT_OPERATIONS = 8, 48  # The size limits of a light field.
_MAX_STEPS = 2**31 - 1  # The limit for a whole solve, which counts its steps in int32.
_MAX_CHECKPOINTS = 2**20
_MAX_FOR_JACOBIAN, _MAX_FOR_SWITCHING = 4096, 1024  # These are numbers of entries in the state.
# In a larger state some entry is often near 0. The default `atol` of that entry shrinks with the
# step as fast as rounding noise does, so a noisy error estimate makes the steps ever shorter.
_MANY_ENTRIES = 32


def _explicit(tableau: Tableau, functions: Functions, options: Options) -> ExplicitRungeKutta:
    if options.resets is None:
        return ExplicitRungeKutta(tableau)
    # Unrolling can double the compilation time. In measurements, it sped up gradients only for
    # light fields with resets.
    operations = sum(1 for _ in equations(functions["field"].in_loop))
    is_light = functions.largest_array <= _LIGHT_ENTRIES and operations <= _LIGHT_OPERATIONS
    return ExplicitRungeKutta(tableau, options.resets.restarts, unroll=is_light)


@dataclass(frozen=True)
class _Native(Solver):
    _tableau: ClassVar[Tableau]
    _does_resets = True
    checkpoints: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.checkpoints is not None:
            check_count("checkpoints", self.checkpoints, _MAX_CHECKPOINTS)

    def _steps_to_keep(self, options: Options) -> int:
        # Each jump takes a step of its own, however easy the field is.
        return self.checkpoints or (48 if options.resets and options.resets.jumps else 32)

    @abc.abstractmethod
    def _problem(self, method: Method, functions: Functions, options: Options) -> Problem:
        """Returns the components that the integration loop runs."""

    def _method(self, functions: Functions, options: Options) -> Method:
        return _explicit(self._tableau, functions, options)

    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        problem = self._problem(self._method(functions, options), functions, options)
        return rules.solve(problem, Operands(args))


@dataclass(frozen=True, kw_only=True)
class _AdaptiveStep(_Native):
    _takes_infinity = True
    norm: Norm = "max"
    control_gradient: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm not in get_args(Norm):
            raise ValueError(f'norm must be "max" or "rms", not {self.norm!r}.')
        if not isinstance(self.control_gradient, bool):
            raise TypeError(f"control_gradient must be a bool, not {self.control_gradient!r}.")

    def _problem(self, method: Method, functions: Functions, options: Options) -> Problem:
        @cache  # Gradient control traces the field, so the passes share one instance.
        def method_for(perturbed: Arguments | None) -> Method:
            if perturbed is None or not self.control_gradient:
                return method
            return GradientControl(method, functions, options, perturbed.y0, perturbed.consts)

        reads_time = functions.reads_time("field")
        controller = partial(Adaptive, options=options, norm=self.norm, reads_time=reads_time)
        kept = self._steps_to_keep(options)
        return Problem(functions, method_for, controller, options, kept, options.mxstep)


class Dopri5(_AdaptiveStep):
    """The adaptive Dormand-Prince method of order 5, with exact gradients of its accepted steps.

    Under `vmap`, each solve in the batch chooses its own steps, and the gradient of a shared
    parameter is accumulated once for the whole batch.

    Args:
        checkpoints: the number of steps to keep in memory for the gradient. The other steps are
            recomputed in the backward pass. The default is 32, or 48 if the solve has jumps.
        norm: the error norm. `"max"` applies the tolerance to every entry of the state. `"rms"`
            applies it only to the root mean square of each leaf, so accurate entries can hide a
            large error in another entry.
        control_gradient: whether, when the solve is differentiated, to choose steps that also keep
            the error of the derivative within the tolerance.
    """

    _tableau = tableaux.DOPRI5


class Tsit5(_AdaptiveStep):
    """The adaptive Tsitouras method of order 5. It takes the same arguments as `Dopri5`."""

    _tableau = tableaux.TSIT5


class Bosh3(_AdaptiveStep):
    """The adaptive Bogacki-Shampine method of order 3. It takes the same arguments as `Dopri5`."""

    _tableau = tableaux.BOSH3


class Dopri8(_AdaptiveStep):
    """The adaptive Dormand-Prince method of order 8 (DOP853).

    It suits smooth fields at tight tolerances, and evaluates the field 15 times per step. Its
    arguments and gradients are as for `Dopri5`.
    """

    def _method(self, functions: Functions, options: Options) -> Method:
        restarts = options.resets is not None and options.resets.restarts
        return Dop853(DOP853.rounded(options.dtype), restarts)


class Adams(_AdaptiveStep):
    """An adaptive Adams-Bashforth-Moulton method of order 4, with one evaluation per step.

    It suits smooth fields that are expensive to evaluate, such as those of continuous normalizing
    flows. After an event or a jump it restarts with short steps. Its arguments and gradients are as
    for `Dopri5`.
    """

    def _method(self, functions: Functions, options: Options) -> Method:
        return PredictorCorrector()


class _Implicit(_AdaptiveStep):
    _is_implicit = True

    @property
    def _differentiates_field(self) -> bool:
        return True

    def _method(self, functions: Functions, options: Options) -> Method:
        size = options.moving_size
        if known_or_large(size) > _MAX_FOR_JACOBIAN:
            raise ValueError(
                "Implicit steps use a dense Jacobian, so the state may have at most "
                f"{_MAX_FOR_JACOBIAN:,} entries, but it has {size}. If the state is a batch, vmap "
                "the solve. Otherwise use an explicit solver such as hk_ode.Dopri5()."
            )
        if not forward_derivatives(functions["field"].in_loop):
            raise TypeError(
                "Implicit steps need the Jacobian of func, but func has no forward-mode derivative "
                "because it calls a custom_vjp function or a callback. Give that function a "
                "jax.custom_jvp rule."
            )
        return Rosenbrock(options)


@dataclass(frozen=True, kw_only=True)
class Rodas5P(_Implicit):
    """Steinebach's adaptive Rosenbrock method of order 5, for stiff problems and DAEs.

    Each step computes the dense Jacobian of the field and inverts one matrix, so the state may have
    at most 4,096 entries. Its arguments and gradients are as for `Dopri5`, except that
    `checkpoints` defaults to 256, since a checkpoint is only one copy of the state.
    """

    def _steps_to_keep(self, options: Options) -> int:
        return self.checkpoints or 256


@dataclass(frozen=True, kw_only=True)
class Auto(_Implicit):
    """Uses `Tsit5`, and changes to `Rodas5P` for as long as the problem is stiff.

    Under `vmap`, it detects stiffness separately for each solve in the batch. It uses `Dopri5` in
    place of `Tsit5` where the larger coefficients of `Tsit5` would magnify errors: with events,
    kinks or switches that depend on the state, and for over 32 entries at the default `atol`.

    It takes only explicit steps if the field has no second derivative or the Jacobian is too
    expensive. The Jacobian is too expensive if the state has more than 1,024 entries, or if the
    product of the `vmap` batch size, the size of the state and the size of the largest array that
    the field computes exceeds 2^24. It takes only implicit steps if the mass matrix is singular or
    traced.

    Its arguments and gradients are as for `Dopri5`, except that the default of `checkpoints` is
    larger for a small state: 64 for up to 16 entries, and 256 for up to 8 entries if the solve has
    jumps or switches that depend only on time.
    """

    def _steps_to_keep(self, options: Options) -> int:
        size, resets = known_or_large(options.moving_size), options.resets
        if size > 16:
            return super()._steps_to_keep(options)
        # A stiff solve takes dozens of steps for the transient after each jump.
        restarts = resets and (resets.jumps or (resets.switches and resets.switches.timed))
        return self.checkpoints or (256 if restarts and size <= 8 else 64)

    def _method(self, functions: Functions, options: Options) -> Method:
        if "mass" in functions:
            return super()._method(functions, options)
        # After a root the solve continues from the interpolant, so its rounding errors accumulate.
        has_roots = options.resets is not None and options.resets.has_roots
        size = known_or_large(options.moving_size)
        meets_noise = has_roots or (options.atol_is_default and size > _MANY_ENTRIES)
        # The error of the shortest step over a kink is proportional to the largest stage weight.
        tableau = tableaux.DOPRI5 if meets_noise or options.has_kinks else tableaux.TSIT5
        explicit = _explicit(tableau, functions, options)
        if size <= _MAX_FOR_SWITCHING and forward_derivatives(functions["field"].in_loop) == 2:
            return Switching(explicit, options, functions.largest_array)
        return explicit


@dataclass(frozen=True)
class _FixedStep(_Native):
    steps: int = None  # type: ignore[assignment]  # Omitting it raises the clearer error below.
    _stride: int = field(default=1, init=False, repr=False)  # See `FixedSteps`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is None:
            name = type(self).__name__
            raise TypeError(
                f"{name} needs the number of steps between output times, as in {name}(steps=20). "
                "For adaptive step sizes, use hk_ode.Dopri5()."
            )
        check_count("steps", self.steps, _MAX_STEPS)

    @property
    def _controls_error(self) -> bool:
        return False

    def _between(self, stride: int) -> Solver:
        solver = replace(self, steps=1)
        object.__setattr__(solver, "_stride", stride)
        return solver

    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        intervals = len(args.times) - 1
        check_count(
            f"For {intervals + 1:,} output times, steps", self.steps, _MAX_STEPS // intervals
        )
        return super()._integrate(functions, options, args, times)

    def _problem(self, method: Method, functions: Functions, options: Options) -> Problem:
        hybrid = options.resets is not None or self._stride > 1
        controller = partial(FixedSteps, steps=self.steps, hybrid=hybrid, stride=self._stride)
        return Problem(
            functions, lambda _: method, controller, options, self._steps_to_keep(options)
        )


class RK4(_FixedStep):
    """The classical Runge-Kutta method of order 4, with `steps` equal steps between output times.

    Jumps and events divide the span into intervals just as output times do. There is no error
    control: `rtol`, `atol` and `hmax` are ignored, and `mxstep` limits only the number of events.
    `checkpoints` is as for `Dopri5`.
    """

    _tableau = tableaux.RK4


class Midpoint(_FixedStep):
    """The explicit midpoint method, of order 2. It takes fixed steps, as `RK4` does."""

    _tableau = tableaux.MIDPOINT


class Euler(_FixedStep):
    """The explicit Euler method, of order 1. It takes fixed steps, as `RK4` does."""

    _tableau = tableaux.EULER
