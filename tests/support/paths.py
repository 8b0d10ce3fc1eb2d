"""Paths of the repository, the built programs and the test data."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The directory of kvkeepd and kvkeep. Set KVKEEP_BIN to test an installed package.
BIN = Path(os.environ.get("KVKEEP_BIN", ROOT / "build" / "bin"))
DATA = ROOT / "tests" / "data"
# Optional third-party inputs, such as published model configs, that are not in the repository.
SHARED = ROOT.parent / "shared"
