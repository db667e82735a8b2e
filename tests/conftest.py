import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, and PyG imports it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.devices.runtime import get_skip_reason
from torch_geometric_product import use_backend

MARKERS = [
    "devices(*types): the test runs only on these device types",
    "real_device: the test does not run on a simulated device",
    "simulated_device: the test runs only on a simulated device",
]

collect_ignore = ["fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-device",
        choices=["cuda", "mps"],
        help="run only the tests that use the device fixture, on a simulated device",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    device_type = config.getoption("--simulate-device")
    if device_type is not None and get_skip_reason() is None:
        from tests.devices.simulation import install_device

        install_device(device_type)


def pytest_generate_tests(metafunc):
    simulated_type = metafunc.config.getoption("--simulate-device")
    if "device" in metafunc.fixturenames:
        device_types = [simulated_type] if simulated_type else list_real_device_types()
        metafunc.parametrize("device", device_types, indirect=True)


def pytest_collection_modifyitems(config, items):
    is_simulated = config.getoption("--simulate-device") is not None
    selected = []
    deselected = []
    for item in items:
        if is_applicable(item, is_simulated):
            selected.append(item)
        else:
            deselected.append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def list_real_device_types():
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    return ["cpu", accelerator.type]


def is_applicable(item, is_simulated):
    """Return whether a test's markers allow its device."""
    if "device" not in getattr(item, "fixturenames", ()):
        return not is_simulated
    if item.get_closest_marker("real_device" if is_simulated else "simulated_device"):
        return False
    if is_simulated and item.callspec.params.get("backend") == "torch":
        return False  # it is the default backend there
    device_type = item.callspec.params["device"]
    return all(device_type in marker.args for marker in item.iter_markers("devices"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[None, "torch"], ids=["default", "torch"])
def backend(request):
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def datasets():
    """The directory of real datasets. Tests that need it skip where it is absent."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("PRODUCT_DATA", default))
    if not directory.is_dir():
        pytest.skip("no directory of real datasets; set PRODUCT_DATA")
    return directory


@pytest.fixture
def device(request):
    """The CPU and any real accelerator, or else the one of ``--simulate-device``."""
    if request.config.getoption("--simulate-device") and get_skip_reason():
        pytest.skip(get_skip_reason())
    if request.param == "cpu":
        return torch.device("cpu")
    return torch.device(request.param, 0)


@pytest.fixture
def triton_device():
    """Selects the Triton kernels: on a GPU if there is one, or else interpreted."""
    pytest.importorskip("triton")
    with use_backend("triton"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
