"""The development sweep's problems with switches, kinks, units and long runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from families import Family, by_name, family, layers, sample

# Switches


@family([(0, 0.5), (0, 1)], (2, 5), level=(0.8, 1.5), fast=(1.5, 3), slow=(0.4, 1), k=(0.03, 0.2))
def threshold(xp: Any, y: Any, t: Any, level: Any, fast: Any, slow: Any, k: Any) -> Any:
    """A tank fills more slowly above a level, and drains into another."""
    inflow = jnp.where(xp.less(y[0], level), fast, slow)
    return jnp.stack([inflow - k * y[0], k * y[0] - y[1]])


@family([0], (105, 120), on=(0, 100, 3), length=(0.1, 20, 3), rate=(1, 3, 3), k=(0.03, 0.3))
def infusions(xp: Any, y: Any, t: Any, on: Any, length: Any, rate: Any, k: Any) -> Any:
    running = ~xp.less(t, on) & xp.less(t, on + length)
    return jnp.where(running, rate, 0).sum() - k * y


@family([(0, 1)], (50, 240), period=(12, 30), length=(1, 10), k=(0.003, 0.1))
def duty_cycle(xp: Any, y: Any, t: Any, period: Any, length: Any, k: Any) -> Any:
    return jnp.where(xp.less(xp.mod(t, period), length), 1, 0) - k * y


@family((-1, 1, 2), (2, 3.9), u=(-1, 1, 40), k=(1, 10), damping=(0.1, 1))
def held_input(xp: Any, y: Any, t: Any, u: Any, k: Any, damping: Any) -> Any:
    return jnp.stack([y[1], u[xp.floor(10 * t).astype(int)] - k * y[0] - damping * y[1]])


@family([(0.5, 2)], (4, 10), gaps=(0.05, 2, 8), u=(0, 2, 9), k=(0.2, 2))
def tabulated_input(xp: Any, y: Any, t: Any, gaps: Any, u: Any, k: Any) -> Any:
    return u[xp.searchsorted(jnp.cumsum(gaps), t)] - k * y**2


@family((-2, 2, 2), (5, 15), k=(1, 4), mu=(0.2, 0.8), force=(0.1, 1.2), rate=(0.3, 1.5))
def friction(xp: Any, y: Any, t: Any, k: Any, mu: Any, force: Any, rate: Any) -> Any:
    """A driven mass on a spring, which sticks and slips."""
    return jnp.stack([y[1], force * jnp.sin(rate * t) - k * y[0] - mu * xp.sign(y[1])])


@family([(0, 0.8)], (5, 12), target=(0.9, 1.3), power=(1, 2.5), swing=(0.2, 1.5))
def thermostat(xp: Any, y: Any, t: Any, target: Any, power: Any, swing: Any) -> Any:
    """The temperature slides along its target for as long as the heater can hold it there."""
    loss = y - swing * jnp.sin(t)
    return jax.lax.cond(xp.less(y[0], target), lambda: power - loss, lambda: -loss)


# Kinks


@family((-2, 2, 4), 3, net=layers((4, 32), (32, 4)))
def relu_network(xp: Any, y: Any, t: Any, net: Any) -> Any:
    return xp.relu(y @ net[0]) @ net[1]


@family([(0.5, 2), 0], (1, 3), stiffness=(100, 3000), drag=(0.01, 0.3))
def contact(xp: Any, y: Any, t: Any, stiffness: Any, drag: Any) -> Any:
    return jnp.stack([y[1], stiffness * xp.maximum(-y[0], 0) - 9.81 - drag * y[1]])


@family((-3, 3, 2), (4, 10), gain=(2, 20), damping=(1, 5), limit=(0.5, 2))
def saturation(xp: Any, y: Any, t: Any, gain: Any, damping: Any, limit: Any) -> Any:
    return jnp.stack([y[1], xp.clip(-gain * y[0] - damping * y[1], -limit, limit)])


@family([(3, 20)], (2, 6), k=(0.02, 0.2), a=0.0, rate=(20, 100))
def inactive_guard(xp: Any, y: Any, t: Any, k: Any, a: Any, rate: Any) -> Any:
    return 1 - k * xp.maximum(y, 0) + a * jnp.cos(rate * t)


# Units


def rescaled(name: str, powers: tuple[int, int, int]) -> Family:
    """A damped pendulum, whose position, speed and time are scaled by these powers of a factor."""

    def field(xp: Any, y: Any, t: Any, gear: Any, pull: Any, length: Any, damping: Any) -> Any:
        return jnp.stack([gear * y[1], -pull * jnp.sin(y[0] / length) - damping * y[1]])

    def draw(rng: np.random.Generator) -> Any:
        position, speed, time = sample(rng, (1e-9, 1e9)) ** np.array(powers)
        params = {
            "gear": position / speed / time,
            "pull": sample(rng, (1, 9)) * speed / time,
            "length": position,
            "damping": sample(rng, (0.05, 1)) / time,
        }
        t = np.linspace(0, sample(rng, (2, 8)) * time, 6)
        return sample(rng, (-1, 1, 2)) * [position, speed], params, t

    return Family(name, field, draw, has_units=True)


scaled_state = rescaled("scaled state", (1, 1, 0))
scaled_entry = rescaled("scaled entry", (0, 1, 0))
scaled_time = rescaled("scaled time", (0, 0, 1))


@family([1, (1e-9, 1e-5)], (15, 30), has_units=True, spread=(1.2, 2), recovery=(0.2, 0.5))
def tiny_seed(xp: Any, y: Any, t: Any, spread: Any, recovery: Any) -> Any:
    """An epidemic that starts from a tiny fraction of the population."""
    infections = spread * y[0] * y[1]
    return jnp.stack([-infections, infections - recovery * y[1]])


# Long runs


@family((0.5, 0.9, 2), (100, 400), outputs=100, growth=(0.7, 1.3), death=(0.7, 1.3))
def many_periods(xp: Any, y: Any, t: Any, growth: Any, death: Any) -> Any:
    """Lotka and Volterra's predators and prey."""
    return jnp.stack([growth * y[0] * (1 - y[1]), death * y[1] * (y[0] - 1)])


@family((0.3, 1, 2), (100, 300), push=(0.1, 0.3), damping=(0.2, 0.5))
def many_events(xp: Any, y: Any, t: Any, push: Any, damping: Any) -> Any:
    """A clock's escapement pushes a damped oscillator in the direction in which it moves."""
    return jnp.stack([y[1], push * xp.sign(y[1]) - y[0] - damping * y[1]])


# Textbook models that once showed a fault


@family(
    [(0.9, 0.99), (0.001, 0.01), 0],
    (60, 200),
    alarm=(0.015, 0.06),
    free=(0.3, 0.6),
    locked=(0.13, 0.25),
)
def lockdown(xp: Any, y: Any, t: Any, alarm: Any, free: Any, locked: Any) -> Any:
    """Contacts fall while an epidemic's cases exceed a level, and immunity wanes."""
    susceptible, ill, immune = y
    infections = jnp.where(xp.greater(ill, alarm), locked, free) * susceptible * ill
    return jnp.stack([immune / 180 - infections, infections - ill / 6, ill / 6 - immune / 180])


@family(
    [(2e8, 6e8), 0, (0.01, 1)],
    (5, 12),
    has_units=True,
    entry=(1e-5, 4e-5),
    death=(2, 5),
    shedding=(0.005, 0.02),
    clearance=(2, 5),
)
def influenza(
    xp: Any, y: Any, t: Any, entry: Any, death: Any, shedding: Any, clearance: Any
) -> Any:
    """A trace of virus infects hundreds of millions of cells. Time is in days."""
    healthy, infected, virus = y
    new = entry * healthy * virus
    return jnp.stack([-new, new - death * infected, shedding * infected - clearance * virus])


@family(
    [0],
    (0.3, 0.8),
    outputs=10,
    has_units=True,
    peak=(6, 24),
    source=(2, 10),
    load=(100, 1000),
    capacitor=(2e-4, 2e-3),
)
def rectifier(xp: Any, y: Any, t: Any, peak: Any, source: Any, load: Any, capacitor: Any) -> Any:
    """A diode charges a capacitor from the mains, for dozens of cycles. The units are SI."""
    current = xp.maximum(peak * jnp.sin(100 * jnp.pi * t) - 0.7 - y, 0) / source
    return (current - y / load) / capacitor


@family((-1.5, 1.5, 2, 3), (1, 3), net=layers((3, 10), (10,), (10, 10), (10, 3)))
def leaky_network(xp: Any, y: Any, t: Any, net: Any) -> Any:
    """A network with two hidden layers, on a batch of two rows."""
    first, bias, second, last = net
    return xp.leaky_relu(xp.leaky_relu(y @ first + bias) @ second) @ last


@family(
    [[(7e6, 8e6), (-1e6, 1e6)], [(-500, 500), (7.6e3, 8.6e3)]],
    (5e3, 3e4),
    has_units=True,
    gravity=3.986e14,
    thrust=(1e-4, 1e-2),
)
def satellite(xp: Any, y: Any, t: Any, gravity: Any, thrust: Any) -> Any:
    """An orbit under a low thrust. The units are SI."""
    position, velocity = y
    distance = jnp.linalg.norm(position)
    pull = gravity / distance**2 * position / distance
    return jnp.stack([velocity, thrust * velocity / jnp.linalg.norm(velocity) - pull])


@family(
    [(1e-3, 1e-2), (1e-10, 1e-8), 0],
    (2e3, 6e3),
    has_units=True,
    growth=(0.5, 1.5),
    breakup=(1e-4, 1e-3),
    nucleation=(1e-5, 1e-4),
)
def fibrils(xp: Any, y: Any, t: Any, growth: Any, breakup: Any, nucleation: Any) -> Any:
    """A protein aggregates from a trace of seeds, whose ends multiply as they break."""
    free, ends, mass = y
    added = 100 * growth * free * ends
    return jnp.stack([-added, breakup * mass / 10 + nucleation * free**3, added])


@family(
    (-1, 1, 2), (150, 400), outputs=20, force=(0.1, 0.5), damping=(0.05, 0.3), cubic=(0.05, 0.5)
)
def resonator(xp: Any, y: Any, t: Any, force: Any, damping: Any, cubic: Any) -> Any:
    """Duffing's oscillator is driven for dozens of periods."""
    x, v = y
    return jnp.stack([v, force * jnp.cos(1.25 * t) - damping * v - x - cubic * x**3])


@family((-1, 1, 2), (30, 100), current=(0.1, 1.2), rate=(0.05, 0.15), leak=(0.6, 0.9))
def neuron(xp: Any, y: Any, t: Any, current: Any, rate: Any, leak: Any) -> Any:
    """FitzHugh and Nagumo's model of spiking."""
    v, w = y
    return jnp.stack([v - v**3 / 3 - w + current, rate * (v + 0.7 - leak * w)])


# Stiff fields

STIFF: dict[str, Any] = {"has_units": True, "is_stiff": True}


@family([1, 0, 0], (1e2, 1e4), **STIFF, slow=(0.01, 0.1), fast=(1e7, 1e8), back=(3e3, 3e4))
def robertson(xp: Any, y: Any, t: Any, slow: Any, fast: Any, back: Any) -> Any:
    first, second, third = slow * y[0], fast * y[1] ** 2, back * y[1] * y[2]
    return jnp.stack([third - first, first - second - third, second])


@family([(0.5, 2), (0.5, 2)], (3, 10), **STIFF, rate=(1e3, 1e6), frequency=(0.5, 2))
def slaved(xp: Any, y: Any, t: Any, rate: Any, frequency: Any) -> Any:
    return jnp.stack([rate * (jnp.cos(frequency * t) + y[1] - y[0]), -(y[0] ** 3) - y[1] / 5])


@family([0, (0.5, 2), 0], (10, 20), **STIFF, on=(30, 1e3), off=(3, 30), dose=(5, 30))
def fast_binding(xp: Any, y: Any, t: Any, on: Any, off: Any, dose: Any) -> Any:
    binding, infusion = on * y[0] * y[1] - off * y[2], dose * xp.less(t, 1)
    return jnp.stack([infusion - y[0] - binding, (1 - y[1]) / 5 - binding, binding - y[2] / 10])


@family(
    [(290, 310)] * 3,
    (100, 1e3),
    **STIFF,
    power=(5, 40),
    off=(20, 90),
    die=(1e-4, 1e-2),
    air=(0.2, 1),
)
def heat_sink(xp: Any, y: Any, t: Any, power: Any, off: Any, die: Any, air: Any) -> Any:
    """A tiny chip heats its case and a heavy radiating block, until it is turned off."""
    inner, outer = 2 * (y[0] - y[1]), y[1] - y[2]
    loss = air * (y[2] - 295) + 1e-9 * (y[2] ** 4 - 295.0**4)
    return jnp.stack([(power * xp.less(t, off) - inner) / die, inner - outer, (outer - loss) / 80])


FAMILIES = by_name(globals())
