"""Measurements that are too slow or too noisy for tests. docs/performance.md has the results."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))  # for the launcher and the counters, which the tests use too
