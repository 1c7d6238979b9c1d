"""Commands, child processes and waiting, for the deployment and browser tests."""

import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
SERVERS = ROOT / ".tools/bin"

T = TypeVar("T")
Arg = str | Path


class Failed(Exception):
    """A command exited with an error. The text is its output."""


def run(*command: Arg, stdin: str = "") -> str:
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=180, check=False
    )
    if done.returncode:
        raise Failed(f"exit {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def http(url: str, body: object = None) -> tuple[int, str]:
    """The status and the text. The status is 0 if nothing answers."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(url, data, timeout=10) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def wait_until_up(url: str) -> None:
    wait_for(url, lambda: http(url)[0] == 200)


class Process:
    def __init__(self, folder: Path, name: str, command: Sequence[Arg]) -> None:
        self.stdout, self.log = folder / f"{name}.out", folder / f"{name}.log"
        with self.stdout.open("w") as out, self.log.open("w") as log:
            self.child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=log, cwd=folder
            )

    def family(self) -> list[int]:
        """Its id, then those of its descendants."""
        pids = [self.child.pid] if self.child.poll() is None else []
        for pid in pids:
            with suppress(OSError):
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    pids.extend(map(int, children.read_text().split()))
        return pids

    def kill(self) -> None:
        for pid in reversed(self.family()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.child.wait()


class Processes(ExitStack):
    """Owns what a test starts, and ends it afterwards."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def start(self, name: str, *command: Arg) -> Process:
        process = Process(self.folder, name, command)
        self.callback(process.kill)
        return process
