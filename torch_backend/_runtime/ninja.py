"""Compile texts side by side in one ninja run, which leaves no process or file behind when it fails or hangs."""

import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_backend._runtime import scratch, toolchain
from torch_backend._runtime.settings import positive_number
from torch_backend._target import allowed_cores, usable_cores
from torch_backend.errors import BuildError

_DEFAULT_TIMEOUT = 300
_LONGEST_WAIT = 10**6  # Seconds; the system's timers overflow not far above.
_LOG_CHARACTERS = 3000
_hangs: dict[tuple[str, str, float], str] = {}  # So that a model of many graphs waits only once.


def compile_texts(command: Sequence[str], texts: Sequence[str], suffix: str, libraries: Sequence[str]) -> list[bytes]:
    """What `command FILE -o OUTPUT libraries` writes, for each text in a file whose name ends in `suffix`."""
    lines = ["rule compile", f"  command = {_quoted(command)} $in -o $out {_quoted(libraries)}"]
    lines += [f"build {number}.out: compile {number}{suffix}" for number in range(len(texts))]
    try:
        with scratch.build_folder() as folder:
            (folder / "build.ninja").write_bytes(os.fsencode("\n".join(lines) + "\n"))
            for number, text in enumerate(texts):
                (folder / f"{number}{suffix}").write_text(text, encoding="utf-8")
            _run(folder, len(texts), command[0])
            outputs = [folder / f"{number}.out" for number in range(len(texts))]
            if not all(output.exists() for output in outputs):
                raise BuildError(f"{command[0]} wrote no output: check that it is a compiler, and that ninja works")
            return [output.read_bytes() for output in outputs]
    except OSError as error:
        raise BuildError(f"cannot build kernels ({error}): set TMPDIR to a writable folder with free space") from error


def _quoted(words: Sequence[str]) -> str:
    """Words as inert text, first for the shell and then for ninja."""
    if any(set(word) & {"\n", "\r"} for word in words):
        raise BuildError(f"ninja cannot run a command with a line break in it: rename the path in {words!r}")
    return shlex.join(words).replace("$", "$$")


def _run(folder: Path, files: int, compiler: str) -> None:
    ninja, jobs = toolchain.ninja_program(), usable_cores()
    patience = positive_number("RESTRIDE_BUILD_TIMEOUT", _DEFAULT_TIMEOUT)
    seconds = min(patience * -(-files // jobs), _LONGEST_WAIT)
    if (ninja, compiler, patience) in _hangs:
        raise BuildError(_hangs[ninja, compiler, patience])
    process = None
    try:
        with unbound():
            process = subprocess.Popen(
                [ninja, f"-j{jobs}"],
                cwd=folder,
                env=os.environ | {"TMPDIR": str(folder)},  # Where a killed compiler leaves its files.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        log = process.communicate(timeout=seconds)[0].decode(errors="replace").strip()
    except OSError as error:
        raise BuildError(f"cannot run {ninja} ({error}): try `pip install --force-reinstall ninja`") from error
    except subprocess.TimeoutExpired:
        _hangs[ninja, compiler, patience] = (
            f"ninja and {compiler} did not finish in {seconds:g} s: check that both work, or raise "
            "RESTRIDE_BUILD_TIMEOUT (seconds)"
        )
        raise BuildError(_hangs[ninja, compiler, patience]) from None
    finally:
        if process and process.returncode != 0:
            _stop(process)
    if process.returncode == 0:
        return
    if "FAILED" in log:
        raise BuildError(
            f"{compiler} failed. Check that it works and has memory and disk space, or choose another compiler "
            f"(`python -m torch_backend doctor` tests it). It said:\n{log[log.index('FAILED') :][:_LOG_CHARACTERS]}"
        )
    ending = f"was killed by signal {-process.returncode}" if process.returncode < 0 else "failed"
    raise BuildError(f"{ninja} {ending}: try `pip install --force-reinstall ninja`\n{log[:_LOG_CHARACTERS]}".strip())


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Let processes that this thread starts use every core."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    bound = os.sched_getaffinity(0)
    try:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed_cores())
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, bound)


def _stop(ninja: "subprocess.Popen[bytes]") -> None:
    """End ninja and all that it started. Each compiler has a process group of its own, in ninja's session."""
    ninja.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        ninja.wait(0.2)
    ninja.kill()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == ninja.pid:
                os.killpg(os.getpgid(int(entry.name)), signal.SIGKILL)
    ninja.wait()
    if ninja.stdout:
        ninja.stdout.close()
