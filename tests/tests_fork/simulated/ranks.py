"""Runs a test's function on forked ranks that have the simulated device."""

import os

import pytest

from tests_fork import simulated
from tests_pytorch.helpers.ranks import run_on_ranks


def run_on_device(world_size, job, float64=True, streams=True):
    """Returns each rank's result, and fails the test if streams raced. The helpers' trainers use the device."""
    if os.environ.get("PL_TEST_ACCELERATOR", "cpu") != "cpu":
        pytest.skip("torch takes one accelerator per process, and the suite is running on another")
    try:
        simulated.build_library()
    except simulated.DeviceUnavailableError as reason:
        pytest.skip(str(reason))

    def run_job():
        simulated.install_device(float64, streams)
        os.environ["PL_TEST_ACCELERATOR"] = simulated.NAME
        result = job()
        assert not simulated.device_log.races, "\n".join(dict.fromkeys(simulated.device_log.races))
        return result

    return run_on_ranks(world_size, run_job)
