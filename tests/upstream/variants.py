"""Keeps one variant of each test function that has variants for both the CPU and the device."""

import collections
import inspect
import re
import zlib

from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal import common_mkldnn

# The tests are older than the helpers of our torch.
common_mkldnn.bf32_on_and_off = common_mkldnn.reduced_f32_on_and_off
database.binary_ufuncs_and_refs = database.binary_ufuncs

CLASSES = {"cpu": "CPU", "tpu": "(?:PRIVATEUSE1|TPU)"}


def without_device(case):
    case = re.sub(f"(?:{'|'.join(CLASSES.values())})::", "::", case)
    return re.sub(r"_(cpu|tpu|privateuse1)(?=(_[a-z]+\d*(_e\dm\d\w*)?)*$)(?!.*_\1)", "", case)


def pytest_addoption(parser):
    parser.addoption("--on", choices=CLASSES)
    parser.addoption("--variant", type=int, default=0)


def pytest_collection_modifyitems(config, items):
    variants = {device: {} for device in CLASSES}
    for item in items:
        for device, suffix in CLASSES.items():
            if re.search(f"{suffix}::", item.nodeid):
                variants[device][without_device(item.nodeid)] = item
    functions = collections.defaultdict(list)
    for name, item in variants["tpu"].items():
        if name in variants["cpu"]:
            functions[item.cls, inspect.unwrap(item.function).__name__].append(name)

    def rank(name):
        number = config.getoption("variant")
        return zlib.crc32(f"{name}{number}".encode()) if number else "float32" not in name

    items[:] = [variants[config.getoption("on")][min(x, key=rank)] for x in functions.values()]
