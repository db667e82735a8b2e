"""What users stored with a release still loads, and computes what it did."""

import functools
import io
import tarfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.fixtures.released_cases import CASES
from torch_geometric_product import mmf, use_backend

ARCHIVES = sorted(Path(__file__).with_name("fixtures").glob("release_*.tar.xz"))

# Patterns of test IDs.
# Release 0.1 stored no basis, so these refit one, which amplifies any rounding.
REFITTED_CASES = [
    "WaveletBasis-from_product",
    "WaveletBasis-coord",
    "WaveletConv-with_basis",
]


@functools.cache
def read_archive(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def list_stored_cases():
    for path in ARCHIVES:
        release = path.name.removeprefix("release_").removesuffix(".tar.xz")
        for name, case in CASES.items():
            if f"{name}/outputs" not in read_archive(path):
                continue  # a case of a later release
            for form in case.forms:
                if (release, form) == ("0.1", "weights_only"):
                    continue  # supported since 0.2
                test_id = f"{release}-{name}-{form}"
                yield pytest.param(path, name, form, id=test_id)


def load_instance(files, name, form, inputs):
    if form == "state_dict":
        module = CASES[name].build(inputs)
        module.load_state_dict(torch.load(io.BytesIO(files[f"{name}/state_dict"])))
        return module.eval()
    if form == "file":
        stored_class = getattr(mmf, name.partition("-")[0])
        return stored_class.load(io.BytesIO(files[f"{name}/file"]))
    file = io.BytesIO(files[f"{name}/pickle"])
    return torch.load(file, weights_only=form == "weights_only")


@pytest.mark.parametrize(("path", "name", "form"), list(list_stored_cases()))
def test_stored_object_gives_its_outputs(path, name, form):
    files = read_archive(path)
    inputs = torch.load(io.BytesIO(files["inputs"]))
    expected = torch.load(io.BytesIO(files[f"{name}/outputs"]))
    with use_backend("torch"):
        instance = load_instance(files, name, form, inputs)
        outputs = CASES[name].run(instance, inputs)
        is_refitted = (
            "0.1" in path.name and form == "state_dict" and name in REFITTED_CASES
        )
        assert_close(outputs, expected, rtol=1e-4, atol=2e-2 if is_refitted else 1e-4)
        if form == "pickle":  # a migrated object must be complete enough to store again
            file = io.BytesIO()
            torch.save(instance, file)
            instance = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            assert_close(CASES[name].run(instance, inputs), outputs)
            assert repr(instance)
