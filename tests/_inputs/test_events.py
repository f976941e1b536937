"""Events and jumps that cannot work are refused with the cause."""

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hk_ode import Diffrax, Event, JaxDopri5, Jumps, solve

pytestmark = pytest.mark.unoptimized

GROUND = Event(lambda y, t: y[0])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"events": Event(lambda y, t: y)}, r"scalar, but returned shape \(2,\).*list of events"),
        ({"events": Event(lambda y, t: (y[0], y[1]))}, "scalar, but returned tuple"),
        ({"events": Event(lambda y, t: None)}, "scalar, but returned NoneType"),
        ({"events": Event(lambda y, t: y[0] < 0)}, "crosses zero, not bool"),
        ({"events": Event(lambda y, t: y[0], update=lambda y, t: y[0])}, r"new_y has shape \(\)"),
        ({"events": [lambda y, t: y[0]]}, r"hk_ode.Event\(condition\)"),
        (
            {"jumps": Jumps([1], lambda y, t, i: {"y": y})},
            "structure of the state.*update returned",
        ),
        ({"jumps": [0.5]}, r"hk_ode.Jumps\(times\)"),
        ({"jumps": Jumps([1, 9, 0.5])}, r"times\[0\] = 1.0 is followed by 0.5. Sort"),
        ({"jumps": Jumps([np.nan])}, "NaN.*pad with inf"),
        ({"jumps": Jumps([[1.0]])}, "vmap the call"),
        ({"jumps": Jumps([1j])}, "real numbers"),
        ({"events": GROUND, "solver": JaxDopri5()}, "JaxDopri5 does not support events"),
        (
            {"jumps": Jumps([1]), "solver": Diffrax(diffrax.Tsit5())},
            "Diffrax does not support events",
        ),
    ],
)
def test_bad_ones_are_refused_at_init_and_at_apply(options, message):
    model = hk.transform(lambda: solve(lambda y, t: -y, jnp.ones(2), [0, 2], **options))
    for call in lambda: model.init(jax.random.key(0)), lambda: model.apply({}, None):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match=r"use hk_ode.Jumps"):
        Event(1.5)
    with pytest.raises(ValueError, match="as update="):
        Event(lambda y, t: y, lambda y, t: -y)
    with pytest.raises(TypeError, match=r"function \(y, t, i, \*args\)"):
        Jumps([1.0], jnp.ones(1))


def test_a_condition_that_takes_time_first_gets_a_warning():
    with pytest.warns(UserWarning, match=r"condition takes \(t, y\)"):
        hk.transform(lambda: solve(lambda y, t: y, 1.0, [0, 1], events=Event(lambda t, y: y))).init(
            0
        )


@pytest.mark.parametrize(
    "events, shape", [(None, None), (GROUND, ()), ([GROUND], (1,)), ([], (0,))]
)
def test_counts_have_the_shape_of_the_events_at_init_and_at_apply(events, shape):
    def counts():
        solution = solve(lambda y, t: -y, jnp.ones(2), [0, 2], events=events)
        assert getattr(solution.event_counts, "shape", None) == shape

    model = hk.transform(counts)
    jax.eval_shape(lambda: model.apply(model.init(0), None))


def test_an_update_takes_its_names_even_if_there_is_no_jump():
    def model(times):
        jumps = Jumps(times, lambda y, t, i: hk.Linear(2)(y))
        ys = solve(lambda y, t: -y, jnp.ones(2), [0, 2], jumps=jumps).ys
        return hk.Linear(3)(ys[-1])

    params = jax.eval_shape(hk.transform(model).init, 0, jnp.ones(0))
    assert params["linear_1"]["b"].shape == (3,)


def test_an_update_that_indexes_a_numpy_array():
    with pytest.raises(TypeError, match=r"jnp.asarray\(values\)\[i\]"):
        solve(lambda y, t: -y, 1.0, [0, 2], jumps=Jumps([1], lambda y, t, i: y + np.ones(1)[i]))
