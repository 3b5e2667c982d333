"""Check restride on a GPU: the correctness tests, compute-sanitizer over each tactic, and the benchmark.

It needs a CUDA build of torch and pytest. It installs nothing, uses no network, and stops within ten minutes.
"""

import argparse
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
TACTICS = "tests/schedule/test_cuda_tactics.py"
SUITE = ["tests/test_on_gpu.py", TACTICS, "tests/test_cases.py", "tests/lower/test_*.py", "tests/ops/test_*.py"]
TEST_SECONDS, ALL_SECONDS = 270, 570


def environment(folder):
    """The checkout as if it were installed, with a cache of its own."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="restride"):
        (info := folder / "restride-0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: restride\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[torch_dynamo_backends]\nrestride = torch_backend.backend:restride\n")
    paths = os.pathsep.join(filter(None, (str(ROOT), str(folder), os.environ.get("PYTHONPATH"))))
    ours = {"PYTHONPATH": paths, "RESTRIDE_TEST_DEVICE": "cuda", "RESTRIDE_CACHE_DIR": str(folder / "cache")}
    return os.environ | ours


def usable_cores(env):
    """Asked in another process, since OpenMP may bind one that imports torch, and its children, to one core."""
    code = "from torch_backend._target import usable_cores; print(usable_cores())"
    return int(subprocess.check_output([sys.executable, "-c", code], env=env))


def checks():
    """Each test file has its own process, since a fault on the device spoils all that follows it there."""
    quick = {"RESTRIDE_CUDA_COMPILER": os.environ.get("RESTRIDE_CUDA_COMPILER", "nvrtc"), "OMP_NUM_THREADS": "1"}
    found = {path.stem: ([*PYTEST, str(path)], quick) for pattern in SUITE for path in sorted(ROOT.glob(pattern))}
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
        exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Or an overrun lands inside the allocator's own blocks.
        for tool in ("memcheck", "racecheck", "synccheck"):
            found[tool] = [sanitizer, "--tool", tool, "--error-exitcode", "1", *PYTEST, TACTICS], exact
    else:
        found["compute-sanitizer"] = None, {}
    return found


def run(name, command, env, out, deadline):
    """Whether it passed. Its output is in `out`."""
    log, outcome = out / f"{name}.log", "not installed, so not run"
    if command:
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True)
        try:
            outcome = "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    print(f"{name}: {outcome}" + (f" ({log})" if command else ""), flush=True)
    return outcome == "passed" or not command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="where logs and figures go")
    parser.add_argument("--scale", default="32", help="the benchmark's batch factor; 32 is well past an L2 cache")
    options, start = parser.parse_args(), time.monotonic()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit(f"{sys.executable} has no torch that sees a GPU: choose another with `make gpu-check PYTHON=...`")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        env = environment(Path(folder))
        with ThreadPoolExecutor(min(usable_cores(env), 14)) as pool:
            jobs = [
                (name, command, env | more, out, start + TEST_SECONDS) for name, (command, more) in checks().items()
            ]
            passed = list(pool.map(lambda job: run(*job), jobs))
        benchmark = [sys.executable, "-m", "benchmarks", "kernels", "--device", "cuda", "--scale", options.scale]
        passed.append(run("benchmark", [*benchmark, "--out", str(out / "kernels")], env, out, start + ALL_SECONDS))
    print((out / "benchmark.log").read_text())
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
