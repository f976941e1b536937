"""PointFlow (Yang et al. 2019) on hk_ode. The names in `__all__` and the commands are public."""

from typing import TYPE_CHECKING, Any

from .errors import UserError, install_hint

if TYPE_CHECKING:
    from .api import Model, compare, evaluate, inspect, load, train

__all__ = ["Model", "UserError", "compare", "evaluate", "inspect", "load", "train"]


def __getattr__(name: str) -> Any:
    # The command line must be able to start without the `pointflow` extra, to report that the extra
    # is missing. So the modules that need it are imported on first use.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from . import api
    except ModuleNotFoundError as error:
        raise ImportError(install_hint(str(error.name), "pointflow")) from error
    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
