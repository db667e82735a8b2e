"""Every Python block of the README and the manual runs, as do those of each release."""

import importlib
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RELEASE_COMMITS = ["226aef2", "71611d1"]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = {
    str(page.relative_to(ROOT)): blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := BLOCK.findall(page.read_text(encoding="utf-8")))
}


def run_blocks(page, blocks):
    namespace = {"__name__": "sample"}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, block {number}", "exec"), namespace)


def read_git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page, PAGES[page])


@pytest.mark.parametrize("commit", RELEASE_COMMITS)
def test_the_samples_of_a_release_run(commit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        pages = read_git("grep", "-l", "^```python", commit, "--", "*.md")
    except subprocess.CalledProcessError:
        pytest.skip("needs the git history")
    for page in pages.split():
        run_blocks(page, BLOCK.findall(read_git("show", page)))


def test_every_public_name_has_an_api_page():
    listed = (ROOT / "docs/api.md").read_text(encoding="utf-8").split()
    for package in ("", ".nn", ".transforms", ".mmf", ".models", ".plot"):
        module = importlib.import_module(f"torch_geometric_product{package}")
        assert set(module.__all__) <= set(listed)
