"""The wheel holds the kernels and the profiles, inside the one package."""

import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

USE = """
import flashtune, torch
from flashtune.store.files import BUNDLED, readable_profiles
q = torch.ones(1, 8, 1, 16, device="cuda" if torch.cuda.is_available() else "cpu")
assert flashtune.flash_attn_func(q, q, q).allclose(q) and list(readable_profiles(BUNDLED))
print(flashtune.__file__, flashtune.explain(q, q, q).passes["forward"].kernel)
"""


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("flashtune", "kernels", "profiles"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"flashtune"}
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", USE],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [str(site / "flashtune/__init__.py"), "portable.forward"], done.stderr
