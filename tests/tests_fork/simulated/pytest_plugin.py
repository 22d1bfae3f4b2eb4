"""A pytest plugin that installs the simulated device in every forked rank, for `make test DEVICE=sim`."""

from multiprocessing.util import register_after_fork

import torch

from tests_fork import simulated


def _install_once(_: object) -> None:
    if not hasattr(torch, simulated.NAME):  # a rank's dataloader workers inherit it
        simulated.install_device()


def pytest_configure() -> None:
    simulated.build_library()
    register_after_fork(simulated, _install_once)
