"""The package as users get it: installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.test_docs import PAGES, ROOT

PRELUDE = """
import sys, torch_geometric
before = set(sys.modules)
import torch_geometric_product as package
from torch_geometric_product import models, nn, transforms
assert package.__file__.startswith(sys.argv[1]), package.__file__
assert not {"matplotlib", "networkx", "numba"} & (set(sys.modules) - before)
sys.modules.update(dict.fromkeys(["matplotlib", "ogb", "sklearn"]))  # not in the base
"""


def run_python(directory, *arguments, **options):
    subprocess.run([sys.executable, *arguments], check=True, cwd=directory, **options)


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The argument of pip for each way to install a copy of the working tree."""
    source = tmp_path_factory.mktemp("source")
    package, ignore = "torch_geometric_product", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / package, source / package, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]:
        subprocess.run([*git, *arguments], check=True, cwd=source)
    output = tmp_path_factory.mktemp("dist")
    run_python(output, "-m", "build", "--no-isolation", "--outdir", output, source)
    (wheel,), (sdist,) = output.glob("*-py3-none-any.whl"), output.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


def install_package(distribution, site):
    """Install into ``site``, and return the contents of the package's files."""
    options = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    run_python(ROOT, "-m", "pip", "install", *options, "--target", site, distribution)
    paths = (site / "torch_geometric_product").rglob("*.*")
    return {path.relative_to(site): path.read_bytes() for path in paths}


def test_an_installation_imports_lightly_and_runs_the_readme_example(
    distributions, tmp_path
):
    site = tmp_path / "site"
    install_package(distributions["wheel"], site)
    assert (site / "torch_geometric_product" / "py.typed").exists()
    example = PRELUDE + PAGES["README.md"][0]
    run_python(
        tmp_path, "-c", example, site, env=os.environ | {"PYTHONPATH": str(site)}
    )


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_a_source_installation_equals_the_wheel(kind, distributions, tmp_path):
    expected = install_package(distributions["wheel"], tmp_path / "wheel")
    assert install_package(distributions[kind], tmp_path / kind) == expected
