import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, and PyG imports it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from torch_geometric_product import use_backend

collect_ignore = ["fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def triton_device():
    """Selects the Triton kernels: on a GPU if there is one, or else interpreted."""
    pytest.importorskip("triton")
    with use_backend("triton"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
