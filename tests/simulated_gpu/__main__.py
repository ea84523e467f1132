"""Python with simulated GPUs: `python -m tests.simulated_gpu 2 -m trainer --towers=2`."""

import argparse
import os
import sys

from tests.simulated_gpu import launch

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("cards", type=int)
parser.add_argument("--card_mb", type=int, default=16384)
options, rest = parser.parse_known_args()
if reason := launch.why_unavailable():
    raise SystemExit(reason)
environment = os.environ | launch.environment(options.cards, options.card_mb)
os.execve(sys.executable, [sys.executable, *rest], environment)
