import numpy as np
import pytest

from hk_ode_pointflow.config import TrainingConfig
from hk_ode_pointflow.training.optimizer import learning_rate


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("linear", [1, 0.75, 0]),
        ("cosine", [1, np.cos(np.pi / 8) ** 2, 0]),
        ("exponential", [1, 0.01**0.25, 0.01]),
        ("step", [1, 0.1, 0.1]),
        ("constant", [1, 1, 1]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, shares):
    options = TrainingConfig(schedule=schedule, learning_rate=2.0, warmup_steps=3)
    rates = [learning_rate(options, 9, done) for done in (0.4, 0.625, 1.0)]
    np.testing.assert_allclose(rates, 2 * np.array(shares), atol=1e-6)
    assert learning_rate(options, 0, 0.0) == 0.5
