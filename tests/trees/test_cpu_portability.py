import os
import subprocess
import sys

import pytest

CHECK_SCRIPT = """
import numba, numpy as np
from shapward.trees.simd import gather_from_table, get_lane_indices, load, permute_lanes, store

@numba.njit
def read_entries(table, indices, out):
    store(out, 0, gather_from_table(table, load(indices, 0)))
    store(out, 16, permute_lanes(load(table, 0), load(indices, 0) + get_lane_indices()))

rng, out = np.random.default_rng(0), np.empty(32, np.float32)
for table_size in (32, 64, 128, 256, 512, 4096):
    table, indices = rng.random(table_size, np.float32), rng.integers(table_size, size=16, dtype=np.int32)
    read_entries(table, indices, out)
    assert (out == table[[*indices, *(indices + np.arange(16)) % 16]]).all(), table_size
"""


@pytest.mark.parametrize("cpu_environment", [{}, {"NUMBA_CPU_NAME": "generic"}])
def test_table_lookups_work_on_native_and_generic_cpu_targets(cpu_environment):
    subprocess.run([sys.executable, "-c", CHECK_SCRIPT], env=os.environ | cpu_environment, check=True)
