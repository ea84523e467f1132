"""How many threads an op gets on a CPU when no flag says. No TensorFlow."""

import os


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def by_default(cpu_towers: int, cores: int) -> int:
    """Towers that fill the cores only get in each other's way by splitting their ops too."""
    return 1 if cpu_towers >= cores else cores
