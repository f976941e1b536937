"""Names the arrays that a checkpoint of run format 1 stored by position.

Format 1 has the keys `learner:0`, `learner:1` and so on, in the order in which JAX flattened the
training state under optax 0.2.9. That order is written out here, and must never follow the
installed optax or the present optimiser. Clipping and weight decay stored nothing.
"""

from .checkpoints import Arrays

_MUON_MIN_SIDE = 16  # in format 1, Muon took the matrices with both sides at least this long


def upgraded(arrays: Arrays, optimizer: str) -> Arrays:
    """Renames the arrays of a checkpoint of any format to the current format's names."""
    numbered = {key for key in arrays if key.startswith("learner:")}
    if not numbered:
        return arrays
    names = {f"learner:{i}": name for i, name in enumerate(_format_1_order(arrays, optimizer))}
    if names.keys() != numbered:
        raise ValueError(f"it has {len(numbered)} arrays of training state, not {len(names)}")
    return {names.get(key, key): value for key, value in arrays.items()}


def _format_1_order(arrays: Arrays, optimizer: str) -> list[str]:
    def weights(part: str) -> list[str]:
        """Each MODULE:NAME of the averaged model, which format 1 did store by name."""
        found = (key.removeprefix(part) for key in arrays if key.startswith(part))
        return sorted(found, key=lambda name: name.split(":"))

    def each(prefix: str, names: list[str]) -> list[str]:
        return [f"{prefix}:{name}" for name in names]

    def adam(names: list[str]) -> list[str]:
        return ["count", *each("mu", names), *each("nu", names)]

    params = weights("params:")
    shapes = {name: arrays[f"params:{name}"].shape for name in params}
    wide = [n for n in params if len(shapes[n]) == 2 and min(shapes[n]) >= _MUON_MIN_SIDE]
    optimizer_state = {
        "adam": adam(params),
        "sgd": each("trace", params),
        "muon": [
            *each("adam", adam([name for name in params if name not in wide])),
            "muon:adam:count",  # optax's Muon has an Adam of its own, which got no parameters
            *each("muon:muon", ["count", *each("mu", wide), "ns_coeffs"]),
        ],
    }[optimizer]
    return [
        *each("raw:params", params),
        *each("raw:state", weights("state:")),
        *each("optimizer", optimizer_state),
        "updates",
    ]
