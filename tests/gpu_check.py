"""Check restride on a GPU: the correctness tests, compute-sanitizer over each tactic, and the benchmark.

It needs a CUDA build of torch and pytest. It installs nothing, uses no network, and stops within ten minutes. It ends
with a digest, and leaves the logs and figures in one archive.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-rfE"]
TACTICS = "tests/schedule/test_cuda_tactics.py"
# What the emulator cannot show comes first, in case time runs out.
RISKIEST = ["tests/test_on_gpu.py", "tests/test_whole_models.py", TACTICS]
OTHERS = ["tests/test_cases.py", "tests/lower/test_*.py", "tests/ops/test_*.py"]
TEST_SECONDS, ALL_SECONDS = 330, 570
DIGEST_CHARACTERS, LINE_CHARACTERS = 6000, 300  # With the benchmark's table, it fits the end of a remote log.


def environment(folder):
    """The checkout as if it were installed, with a cache of its own."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="restride"):
        (info := folder / "restride-0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: restride\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[torch_dynamo_backends]\nrestride = torch_backend.backend:restride\n")
    paths = os.pathsep.join(filter(None, (str(ROOT), str(folder), os.environ.get("PYTHONPATH"))))
    ours = {"PYTHONPATH": paths, "RESTRIDE_TEST_DEVICE": "cuda", "RESTRIDE_CACHE_DIR": str(folder / "cache")}
    return os.environ | ours | {"COLUMNS": str(LINE_CHARACTERS)}  # pytest cuts a failure's text to fit.


def usable_cores(env):
    """Asked in another process, since OpenMP may bind one that imports torch, and its children, to one core."""
    code = "from torch_backend._target import usable_cores; print(usable_cores())"
    return int(subprocess.check_output([sys.executable, "-c", code], env=env))


def checks():
    """In order. Each test file has its own process, since a fault on the device spoils all that follows it there."""
    quick = {"RESTRIDE_CUDA_COMPILER": os.environ.get("RESTRIDE_CUDA_COMPILER", "nvrtc"), "OMP_NUM_THREADS": "1"}

    def tests(patterns):
        return {path.stem: ([*PYTEST, str(path)], quick) for pattern in patterns for path in sorted(ROOT.glob(pattern))}

    found = tests(RISKIEST)
    found["default-compiler"] = [*PYTEST, RISKIEST[0], "-k", "graph_capture"], {}  # nvcc, if there is one.
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
        exact = quick | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Or an overrun lands inside the allocator's blocks.
        for tool in ("memcheck", "racecheck", "synccheck"):
            found[tool] = [sanitizer, "--tool", tool, "--error-exitcode", "1", *PYTEST, TACTICS], exact
    else:
        found["compute-sanitizer"] = None, {}
    return found | tests(OTHERS)


def run(name, command, env, logs, deadline):
    """Its outcome. Its output is in `logs`."""
    if not command:
        return "not installed"
    if time.monotonic() >= deadline:
        return "OUT OF TIME"
    with (logs / f"{name}.log").open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        return "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def lines_of(log):
    return log.read_text(errors="replace").strip().splitlines() if log.exists() else []


def digest(outcomes, logs):
    """A line for each check, and the first failures of each that did not pass."""
    bad = [name for name, outcome in outcomes.items() if outcome.isupper()]
    text = []
    for name, outcome in outcomes.items():
        lines = lines_of(logs / f"{name}.log")
        counts = re.search(r"\d+ (passed|failed|skipped).* in [\d.]+s", "\n".join(lines))
        text.append(f"{name}: {outcome}" + (f" ({counts[0]})" if counts else ""))
        if name in bad:
            failures = [line for line in lines if line.startswith(("FAILED", "ERROR", "========= "))] or lines[-5:]
            text.append(
                "\n".join(f"    {line[:LINE_CHARACTERS]}" for line in failures)[: DIGEST_CHARACTERS // len(bad)]
            )
    return "\n".join(filter(None, text))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="the folder for the archive")
    parser.add_argument("--scale", default="32", help="the benchmark's batch factor; 32 is well past an L2 cache")
    options, start = parser.parse_args(), time.monotonic()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit(f"{sys.executable} has no torch that sees a GPU: choose another with `make gpu-check PYTHON=...`")
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        env, logs = environment(Path(folder)), Path(folder, "logs")
        logs.mkdir()
        with ThreadPoolExecutor(min(usable_cores(env), 14)) as pool:
            jobs = {
                name: pool.submit(run, name, command, env | more, logs, start + TEST_SECONDS)
                for name, (command, more) in checks().items()
            }
        outcomes = {name: job.result() for name, job in jobs.items()}
        benchmark = [sys.executable, "-u", "-m", "benchmarks", "kernels", "--device", "cuda", "--scale", options.scale]
        outcomes["benchmark"] = run(
            "benchmark", [*benchmark, "--out", str(logs / "kernels")], env, logs, start + ALL_SECONDS
        )
        print(*lines_of(logs / "benchmark.log")[-35:], digest(outcomes, logs), sep="\n")
        print("Logs and figures:", shutil.make_archive(str(options.out / "gpu-check"), "gztar", logs))
    sys.exit(any(outcome.isupper() for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
