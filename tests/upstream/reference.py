"""Leaves out the tests that fail on the CPU, since a failure on the device is run twice."""

import pathlib

from torch_tpu._cli.compat.runner import Journal


def pytest_addoption(parser):
    parser.addoption("--reference", type=pathlib.Path)


def pytest_collection_modifyitems(config, items):
    outcomes = Journal(config.getoption("reference")).outcomes
    items[:] = [item for item in items if outcomes[item.nodeid].status != "failed"]
