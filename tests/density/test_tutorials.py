"""The manual's programs that call `Density.fit`. They would train for minutes, so here they get no
time for it. They are fenced as `py`, which `tests/test_docs.py` does not run.
"""

import re
from pathlib import Path

import numpy as np
import pytest

from hk_ode import Density

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["density.md", "tutorials/density.md", "tutorials/posterior.md"])
def test_the_program_runs(page, tmp_path, monkeypatch):
    fit = Density.fit
    monkeypatch.setattr(Density, "fit", lambda *args, **kw: fit(*args, **kw | {"minutes": 1e-9}))
    monkeypatch.chdir(tmp_path)
    [program] = re.findall(r"^```py\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    with pytest.warns(UserWarning, match="the time ran out"):
        exec(program, names := {})
    assert np.isfinite(np.asarray(names["samples"])).all()
