import logging

import pytest

from hk_ode_pointflow import cli
from hk_ode_pointflow.cli.console import as_flags


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Give `data=`.", "Give --data."),
        ("`training.batch_size=2` or `save_every=`", "--training.batch-size 2 or --save-every"),
        ('`init="my runs/a_b"` or `split="all"`', "--init my runs/a_b or --split all"),
        ("`model.point_widths=(8, 8)`, not (4,)", "--model.point-widths (8, 8), not (4,)"),
        ("the `out=` of `train`, `a_b`.npy, x=1", "the --out of `train`, `a_b`.npy, x=1"),
    ],
)
def test_options_become_flags_and_nothing_else_changes(message, shown):
    assert as_flags(message) == shown


def test_the_librarys_log_is_shown_with_flags_and_only_during_a_command(capsys):
    logger = logging.getLogger("hk_ode_pointflow.evaluation")
    with cli.logging_to_stderr():
        logger.info("of `split=val`")
    logger.info("afterwards")
    assert capsys.readouterr().err == "of --split val\n"
