import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import torch_backend

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_holds_the_headers_and_the_entry_point(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1", reason="older ones cannot build a wheel by themselves")

    def build(kind, folder):
        code = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, capture_output=True)

    checkout = tmp_path / "checkout"
    for folder in ("csrc", "torch_backend"):
        shutil.copytree(ROOT / folder, checkout / folder)
    for file in ("setup.py", "pyproject.toml"):
        shutil.copy(ROOT / file, checkout)
    build("sdist", checkout)
    shutil.unpack_archive(*tmp_path.glob("*.tar.gz"), tmp_path / "sdist")
    build("wheel", *(tmp_path / "sdist").iterdir())
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        names = set(wheel.namelist())
        entry_points = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    headers = {f"torch_backend/{path.relative_to(checkout)}" for path in checkout.glob("csrc/**/*") if path.is_file()}
    modules = {str(path.relative_to(checkout)) for path in checkout.glob("torch_backend/**/*.py")}
    shipped = {name for name in names if ".dist-info/" not in name}
    assert headers and shipped == headers | modules | {"torch_backend/py.typed"}
    assert f"restride-{torch_backend.__version__}.dist-info/METADATA" in names
    assert "[torch_dynamo_backends]\nrestride = torch_backend.backend:restride" in entry_points
