"""Fault injection for worker processes that have this directory on PYTHONPATH.

A job's `seed` option selects the fault in its shards: a segmentation fault, a hang or memory exhaustion.
"""

import ctypes
import sys
import time

CRASH_SEED, HANG_SEED, MEMORY_EXHAUSTION_SEED = 901, 902, 903


def inject_fault(seed):
    if seed == CRASH_SEED:
        ctypes.string_at(0)
    _allocation = b"x" * (900 << 20) if seed == MEMORY_EXHAUSTION_SEED else b""
    time.sleep(600)


def install_fault_injection():
    from shapward_jobs.runtime.input_loader import InputLoader

    original_prepare = InputLoader.prepare_computation

    def prepare_with_fault(loader, job_spec):
        computation = original_prepare(loader, job_spec)
        if (seed := job_spec.options.get("seed")) in (CRASH_SEED, HANG_SEED, MEMORY_EXHAUSTION_SEED):
            computation.run_shard_with_inputs = lambda *_: inject_fault(seed)
        return computation

    InputLoader.prepare_computation = prepare_with_fault


if "shapward_worker" in sys.orig_argv:
    install_fault_injection()
