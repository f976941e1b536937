"""If JAX lacks a private name that we use, the error lists the workarounds."""

import sys

import pytest

from hk_ode._jax import private


def test_a_missing_switch_names_working_versions_and_another_solver(monkeypatch):
    monkeypatch.delattr(sys.modules["jax._src.config"], "_check_vma")
    with pytest.raises(ImportError, match=r"_check_vma.*JAX 0\.10\.2.*Dopri5"):
        private.without_varying_check()
