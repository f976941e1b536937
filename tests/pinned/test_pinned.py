import json

import pytest
from numpy.testing import assert_allclose

from .cases import CASES, RESULTS, results_of


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.core) if n == "PointFlow" else n for n in CASES]
)
def test_results_are_as_pinned(name, standard_promotion):
    pinned, results = json.loads(RESULTS.read_text())[name], results_of(name)
    assert results.keys() == pinned.keys()
    assert results.pop("counts", None) == pinned.get("counts")
    tolerance = 1e-4 if name == "PointFlow" else 1e-9
    for kind, values in results.items():
        assert_allclose(values, pinned[kind], tolerance, tolerance, err_msg=kind)
