import runpy
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
README = ROOT / "README.md"
VERSION = runpy.run_path(str(ROOT / "torch_backend/__init__.py"))["__version__"]
# csrc/ is at the top of the checkout, and ships as data inside the package.
HEADERS = {
    ".".join(("torch_backend", *folder.relative_to(ROOT).parts)): folder.relative_to(ROOT).as_posix()
    for folder in (ROOT / "csrc", *(ROOT / "csrc").rglob("*"))
    if folder.is_dir()
}
EXPLAIN = ["pygraphviz>=2", "rich>=13"]  # From version 2, the wheels of pygraphviz carry Graphviz.
MEASURING = ["matplotlib>=3.7", "rich>=13", "transformers>=5.27"]
PEERS = ["onnx", "onnx-ir", "onnxruntime", "gguf", "llama-cpp-python", "torchao"]
FOR_NNCF = ["psutil", "pydot", "tabulate"]  # The Makefile installs it without its dependencies.
BENCHMARK = [*MEASURING, *PEERS, *FOR_NNCF, "pillow", "scikit-learn"]
# The Makefile adds timm where it can. Its torchvision would replace torch, or fail to import beside a +cpu build.
RECIPES = ["accelerate", "lightning", "peft", "sentence-transformers>=6.3", "torchao"]
DEV = [*EXPLAIN, *MEASURING, *RECIPES, "expecttest", "hypothesis", "mypy", "pytest>=8", "pytest-xdist>=3.2", "ruff"]

setup(
    name="restride",
    version=VERSION,
    description="A torch.compile backend that runs PyTorch models fast on a CPU, from float32 to int4, and ships them",
    classifiers=[
        "Development Status :: 4 - Beta",
        "Intended Audience :: Developers",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: C++",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Topic :: Software Development :: Compilers",
        "Typing :: Typed",
    ],
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[*find_packages(include=["torch_backend", "torch_backend.*"]), *HEADERS],
    package_dir=HEADERS,
    package_data={"torch_backend": ["py.typed"]} | {package: ["*.*"] for package in HEADERS},
    install_requires=["torch>=2.11,<2.15", "sympy", "numpy", "ninja"],
    extras_require={"explain": EXPLAIN, "benchmark": BENCHMARK, "dev": DEV},
    entry_points={"torch_dynamo_backends": ["restride = torch_backend.backend:restride"]},
)
