"""The manual's code, and the direction of imports."""

import ast
import doctest
import re
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import mgjax as mg
from mgjax import plot, problems, td

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LAYERS = [
    "_limits",
    "_progress",
    "_jax",
    "_sparse",
    "_graphs",
    "_models",
    "_coarsening",
    "_multigrid",
    "_linear",
    "_evaluation",
    "_control",
    "td",
    "problems",
    "plot",
    "__init__",
    "__main__",
]


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.name)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in code_blocks(page):
        if "import gymnax" in block:
            pytest.importorskip("gymnax")
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (mg, td, problems, plot)
    for name in module.__all__
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name):
    if "gymnax" in name:
        pytest.importorskip("gymnax")
    known = {"mg": mg, "td": td, "problems": problems, "plot": plot, "jax": jax, "np": np}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, extraglobs=known):
        runner.run(example)
    plt.close("all")
    assert runner.tries and not runner.failures


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    allowed = {"mgjax", "jax", "numpy", "scipy", "chex", "tqdm", "matplotlib", *sys.stdlib_module_names}
    for path in (ROOT / "mgjax").rglob("*.py"):
        layer = path.relative_to(ROOT / "mgjax").parts[0].removesuffix(".py")
        for package, *rest in imports(path):
            assert package in allowed, f"{path} imports {package}"
            if package == "mgjax":
                used = rest[0] if rest and rest[0] in LAYERS else "__init__"
                assert LAYERS.index(used) <= LAYERS.index(layer), f"{path} imports {used}"
            if layer == "_coarsening":
                on_host = package != "mgjax" or rest[0] == layer or rest[:2] == ["_sparse", "csr"]
                assert package != "jax" and on_host, f"{path} reaches JAX"


def test_experiments_use_public_names_only():
    for path in (ROOT / "experiments").rglob("*.py"):
        assert not [
            name
            for name in imports(path)
            if name[0] == "mgjax" and any(part.startswith("_") for part in name)
        ]


def test_importing_changes_no_setting_and_the_demonstration_runs(tmp_path):
    script = (
        "import jax, runpy; before = dict(jax.config.values); import mgjax.td, mgjax.problems; "
        "assert all(jax.config.values[name] == value for name, value in before.items()); "
        "runpy.run_module('mgjax', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--plot", str(tmp_path / "demo.png")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"error bound +(\S+)", output)[1]) < 1e-6
    plain, multigrid = (float(share) for share in re.findall(r"([\d.]+)%$", output, re.MULTILINE))
    assert multigrid < plain / 5 and (tmp_path / "demo.png").exists()
