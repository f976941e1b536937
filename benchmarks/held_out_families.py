"""The held-out sweep's problems: textbook models, on which no solver may be tuned.

If one of them reveals a fault, move it to `development_families.py` and write another here.
"""

from typing import Any

import jax
import jax.numpy as jnp
from families import by_name, family, layers

# Smooth fields


@family((-1.5, 1.5, 3), (5, 20), inertia=(1, 3, 3), torque=(-0.1, 0.1, 3), drag=(0.005, 0.1))
def rigid_body(xp: Any, y: Any, t: Any, inertia: Any, torque: Any, drag: Any) -> Any:
    """Euler's equations for a tumbling body."""
    return (jnp.cross(inertia * y, y) + torque - drag * y) / inertia


@family((0.2, 2, 2), (30, 100), leak=(0.03, 0.12), supply=(0.3, 0.9))
def glycolysis(xp: Any, y: Any, t: Any, leak: Any, supply: Any) -> Any:
    """Sel'kov's model, in which a product speeds up its own making and the flux oscillates."""
    product, substrate = y
    flux = (leak + product**2) * substrate
    return jnp.stack([flux - product, supply - flux])


@family((0.2, 5, 2, 3), (10, 40), strength=(5, 100), hill=(1.8, 3), decay=(0.2, 3))
def repressilator(xp: Any, y: Any, t: Any, strength: Any, hill: Any, decay: Any) -> Any:
    """Three genes, each of whose proteins represses the next."""
    rna, protein = y
    made = strength / (1 + jnp.roll(protein, 1) ** hill) + 0.05
    return jnp.stack([made - rna, decay * (rna - protein)])


@family((-1, 1, 3, 4), (1, 6), net=layers((4, 12), (12,), (12, 4), (4, 4)))
def gated_network(xp: Any, y: Any, t: Any, net: Any) -> Any:
    """A continuous recurrent cell, on a batch of three rows."""
    first, clock, last, gate = net
    return jax.nn.sigmoid(y @ gate) * (jax.nn.gelu(y @ first + t * clock) @ last - y)


# Switches


@family(
    [(15, 18), (15, 18)],
    (20, 60),
    target=(20, 23),
    power=(1.5, 4),
    loss=(0.05, 0.12),
    wall=(0.1, 0.4),
)
def incubator(xp: Any, y: Any, t: Any, target: Any, power: Any, loss: Any, wall: Any) -> Any:
    """A relay with no hysteresis holds the air at a target, while the walls warm up."""
    air, walls = y
    heat = jnp.where(xp.less(air, target), power, 0)
    return jnp.stack([heat - wall * (air - walls), wall * (air - walls) / 3 - loss * (walls - 12)])


@family((0.2, 1, 2), (4, 12), opens=(0.1, 0.4), closes=(0.45, 0.9), effort=(0.5, 3), birth=(1, 3))
def fishery(xp: Any, y: Any, t: Any, opens: Any, closes: Any, effort: Any, birth: Any) -> Any:
    """Young and adult fish, with an open season in each year."""
    young, adult = y
    season = t - xp.floor(t)
    catch = effort * adult * (xp.greater(season, opens) & xp.less(season, closes))
    return jnp.stack([birth * adult / (1 + adult) - young, 0.8 * young - 0.3 * adult - catch])


@family((0, 1, 3), (5, 15), levels=(0.3, 0.7, 3), made=(0.9, 1.5, 3), decay=(0.7, 1.2, 3))
def gene_circuit(xp: Any, y: Any, t: Any, levels: Any, made: Any, decay: Any) -> Any:
    """Glass's model, in which each gene is either on or off."""
    return made * xp.less(jnp.roll(y, 1), levels).astype(y.dtype) - decay * y


@family((-1, 1, 2), (3, 8), slope=(0.7, 3), gain=(2, 5), load=(0.1, 1), rate=(0.5, 1.5))
def servo(xp: Any, y: Any, t: Any, slope: Any, gain: Any, load: Any, rate: Any) -> Any:
    """A sliding-mode controller makes a loaded arm follow a sine."""
    angle, speed = y
    surface = slope * (angle - jnp.sin(rate * t)) + speed - rate * jnp.cos(rate * t)
    return jnp.stack([speed, -gain * xp.sign(surface) - load * jnp.sin(angle) - 0.2 * speed])


@family(
    [0, 0, 0],
    12,
    outputs=12,
    rates=(0.5, 20, 5),
    clearance=(0.2, 1.5),
    exchange=(0.1, 1, 2),
    onset=(0.3, 2),
)
def anaesthesia(
    xp: Any, y: Any, t: Any, rates: Any, clearance: Any, exchange: Any, onset: Any
) -> Any:
    """A pump follows a schedule, and the drug spreads to the tissues and its site of effect."""
    blood, tissue, site = y
    rate = rates[xp.searchsorted(jnp.array([0.25, 2.0, 5.5, 9.0]), t)]
    uptake = exchange[0] * blood - exchange[1] * tissue
    return jnp.stack([rate - clearance * blood - uptake, uptake, onset * (blood - site)])


@family([(-1, 1), (-1, 1)], (3, 8), step=(0.1, 0.4), gain=(1, 4), target=(-1, 1), drag=(0.3, 1))
def encoder(xp: Any, y: Any, t: Any, step: Any, gain: Any, target: Any, drag: Any) -> Any:
    """A position controller reads a sensor of finite resolution."""
    reading = step * xp.round(y[0] / step)
    return jnp.stack([y[1], gain * (target - reading) - drag * y[1] - 0.5 * y[0]])


@family(
    [0, 0, (1.3, 1.8)],
    (8, 16),
    has_units=True,
    thrust=(40, 90),
    burn=(0.15, 0.4),
    dry=(0.8, 1.1),
    drag=(3e-4, 3e-3),
)
def rocket(xp: Any, y: Any, t: Any, thrust: Any, burn: Any, dry: Any, drag: Any) -> Any:
    """The motor stops when the fuel runs out."""
    height, speed, mass = y
    push, flow = jax.lax.cond(xp.greater(mass, dry), lambda: (thrust, burn), lambda: (0.0, 0.0))
    resistance = drag * jnp.exp(-height / 8000) * speed * jnp.sqrt(speed**2 + 1)
    return jnp.stack([speed, (push - resistance) / mass - 9.81, -flow])


# Kinks


@family((-1.5, 1.5, 2, 3), (1, 3), net=layers((3, 8), (3, 8), (8, 8), (8,), (8, 3)))
def maxout_network(xp: Any, y: Any, t: Any, net: Any) -> Any:
    """A maxout layer feeds a clipped one, on a batch of two rows."""
    left, right, second, bias, last = net
    return xp.clip(xp.maximum(y @ left, y @ right) @ second + bias, -1, 1) @ last


@family(
    [(1, 3), (1, 3), (0.02, 0.3)],
    (10, 40),
    supply=(1, 4, 2),
    half=(0.2, 1, 2),
    needs=(0.5, 2, 2),
    dilution=(0.1, 0.5),
)
def chemostat(xp: Any, y: Any, t: Any, supply: Any, half: Any, needs: Any, dilution: Any) -> Any:
    """Algae grow as fast as the scarcer of two nutrients allows."""
    nutrients, algae = y[:2], y[2]
    growth = algae * xp.minimum(*(nutrients / (half + nutrients)))
    return jnp.append(dilution * (supply - nutrients) - needs * growth, growth - dilution * algae)


@family(
    (12, 20, 2), 24, outputs=8, weather=(-5, 15, 13), gain=(0.5, 3), power=(2, 6), loss=(0.05, 0.3)
)
def building(xp: Any, y: Any, t: Any, weather: Any, gain: Any, power: Any, loss: Any) -> Any:
    """A heater of limited power warms a room and its walls, under interpolated weather."""
    air, wall = y
    outside = xp.interp(t, jnp.linspace(0, 24, 13), weather)
    heat = xp.clip(gain * (21 - air), 0, power)
    return jnp.stack([heat + 0.6 * (wall - air), 0.2 * (air - wall) + loss * (outside - wall)])


@family((-0.5, 0.5, 2), (2, 6), spring=(20, 80), bump=(0.5, 2), rebound=(2, 6), road=(3, 12))
def suspension(xp: Any, y: Any, t: Any, spring: Any, bump: Any, rebound: Any, road: Any) -> Any:
    """A car's damper is firmer in one direction, and has a quadratic term."""
    travel, speed = y[0] - 0.2 * jnp.sin(road * t), y[1] - 0.2 * road * jnp.cos(road * t)
    damper = jnp.where(xp.greater(speed, 0), rebound * speed, bump * speed)
    return jnp.stack([y[1], -spring * travel - damper - 0.3 * speed * xp.abs(speed)])


# Units


@family(
    [0, 0],
    (1e-4, 3e-4),
    has_units=True,
    duty=(0.2, 0.8),
    supply=(5, 48),
    coil=(1e-5, 1e-4),
    capacitor=(4e-6, 5e-5),
    load=(1, 10),
)
def buck_converter(
    xp: Any, y: Any, t: Any, duty: Any, supply: Any, coil: Any, capacitor: Any, load: Any
) -> Any:
    """A power supply switches at 100 kHz. The units are SI."""
    current, voltage = y
    applied = jnp.where(xp.less(xp.mod(1e5 * t, 1), duty), supply, 0)
    return jnp.stack([(applied - voltage) / coil, (current - voltage / load) / capacitor])


@family(
    [(1e-9, 1e-7), (1e-11, 1e-9), 0],
    (600, 7200),
    has_units=True,
    on=(1e4, 1e6),
    off=(1e-4, 1e-2),
    clearance=(1e-4, 1e-3),
)
def receptor(xp: Any, y: Any, t: Any, on: Any, off: Any, clearance: Any) -> Any:
    """A drug binds its receptor. The units are moles per litre and seconds."""
    drug, free, bound = y
    binding = on * drug * free - off * bound
    return jnp.stack([-binding - clearance * drug, -binding, binding])


@family(
    [(-1e-3, 1e-3, 3), (-300, 300, 3)],
    (1e-5, 4e-5),
    has_units=True,
    cyclotron=(1.5e6, 3e6),
    axial=(3e5, 8e5),
    flaw=(1e3, 5e4),
)
def ion_trap(xp: Any, y: Any, t: Any, cyclotron: Any, axial: Any, flaw: Any) -> Any:
    """An ion circles in a Penning trap with a slightly anharmonic well. The units are SI."""
    position, velocity = y
    well = axial**2 * position * jnp.array([0.5, 0.5, -1]) * (1 + flaw * position**2)
    return jnp.stack([velocity, well + cyclotron * jnp.array([velocity[1], -velocity[0], 0])])


@family(
    [(1e7, 1e8), (1, 100)],
    (2e-9, 6e-9),
    has_units=True,
    pump=(1.5e17, 3e17),
    gain=(4e3, 8e3),
    lifetime=(1.5e-9, 3e-9),
    cavity=(2e-12, 4e-12),
)
def laser(xp: Any, y: Any, t: Any, pump: Any, gain: Any, lifetime: Any, cavity: Any) -> Any:
    """A diode laser turns on. The state counts carriers and photons, and time is in seconds."""
    carriers, photons = y
    emitted, decayed = gain * (carriers - 1e8) * photons, carriers / lifetime
    return jnp.stack([pump - decayed - emitted, emitted - photons / cavity + 1e-4 * decayed])


@family(
    [(1e8, 1e10), (5, 50), 0],
    (3e4, 8e4),
    has_units=True,
    growth=(1e-4, 3e-4),
    half=(2, 10),
    ration=(1e-14, 1e-13),
    poison=(10, 40),
)
def fermenter(xp: Any, y: Any, t: Any, growth: Any, half: Any, ration: Any, poison: Any) -> Any:
    """Yeast turns sugar into alcohol, which slows it. The state counts cells and kilograms."""
    cells, sugar, alcohol = y
    births = growth * cells * sugar / (half + sugar) / (1 + alcohol / poison)
    return jnp.stack([births, -ration * births, 0.45 * ration * births])


# Long runs


@family(
    (-0.5, 0.5, 2, 2),
    (150, 400),
    outputs=20,
    wind=(0.02, 0.2),
    tuning=(0.8, 1.1),
    damping=(0.05, 0.3),
)
def tower(xp: Any, y: Any, t: Any, wind: Any, tuning: Any, damping: Any) -> Any:
    """Gusts sway a tower with a pendulum damper for dozens of periods."""
    (sway, angle), (speed, swing) = y
    pull = tuning * jnp.sin(angle) + damping * swing
    push = wind * jnp.sin(0.9 * t) - sway - 0.02 * speed + 0.1 * pull
    return jnp.stack([y[1], jnp.stack([push, -pull - push * jnp.cos(angle)])])


@family(
    (-1, 1, 2),
    (500, 1500),
    outputs=20,
    period=(23.5, 24.7),
    daylight=(8, 16),
    light=(0.2, 0.6),
    stiffness=(0.1, 0.3),
)
def body_clock(
    xp: Any, y: Any, t: Any, period: Any, daylight: Any, light: Any, stiffness: Any
) -> Any:
    """Weeks of days and nights entrain a van der Pol oscillator. Time is in hours."""
    x, v = y
    drive = light * xp.less(xp.mod(t, 24), daylight)
    slopes = [v + stiffness * (x - 4 * x**3 / 3) + drive, -((24 / period) ** 2) * x]
    return jnp.pi / 12 * jnp.stack(slopes)


@family(
    [(0.2, 0.6), (0.2, 0.6)],
    (150, 400),
    outputs=10,
    tide=(0.8, 1.5),
    sill=(0.4, 0.7),
    weir=(0.1, 0.5),
)
def lagoon(xp: Any, y: Any, t: Any, tide: Any, sill: Any, weir: Any) -> Any:
    """High tides spill over a sill into a lagoon, which seeps into the ground. Time is in hours."""
    level, ground = y
    sea = tide * (0.75 * jnp.sin(0.506 * t) + 0.25 * jnp.sin(0.524 * t))
    seepage = 0.02 * (level - ground)
    return jnp.stack([weir * xp.maximum(sea - sill, 0) - seepage, seepage - 0.03 * ground])


# Stiff fields

STIFF: dict[str, Any] = {"has_units": True, "is_stiff": True}


@family(
    [(1e-4, 1e-3), (1e-7, 1e-6), 0], (20, 200), **STIFF, on=(1e6, 1e8), off=(1e2, 1e4), turn=(3, 30)
)
def enzyme(xp: Any, y: Any, t: Any, on: Any, off: Any, turn: Any) -> Any:
    """An enzyme binds its substrate far faster than it uses that up. The units are molar."""
    substrate, free, bound = y
    binding = on * substrate * free - off * bound
    return jnp.stack([-binding, turn * bound - binding, binding - turn * bound])


@family(
    [(1e6, 1e8), (3e11, 3e12)],
    (4e4, 1.7e5),
    **STIFF,
    source=(1e6, 1e7),
    form=(1, 30),
    split=(3e-4, 1e-3),
    loss=(1e-16, 1e-15),
)
def ozone(xp: Any, y: Any, t: Any, source: Any, form: Any, split: Any, loss: Any) -> Any:
    """Chapman's cycle of atomic oxygen and ozone, per cubic centimetre, under a polar sun."""
    light = 0.55 + 0.45 * jnp.cos(2 * jnp.pi / 86400 * t)
    formed, lost = form * y[0] - light * split * y[1], loss * y[0] * y[1]
    return jnp.stack([light * source - formed - lost, formed - lost])


FAMILIES = by_name(globals())
