"""How many cores there are to work on."""

import os


def usable_cores() -> int:
    """Under Slurm or in a container, these can be far fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
