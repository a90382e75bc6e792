"""Runs a test's body on every rank of a job. Jobs are kept, since starting one takes seconds.

As a script, this is that job. Treadle's own launcher starts its ranks.
"""

import atexit
import functools
import inspect
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

import pytest

import treadle

SECONDS = 250
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
}
_jobs = {}


def on_ranks(*sizes):
    """Make a test that runs on every rank, for each of these world sizes. It takes that as `size`."""

    def decorate(case):
        @functools.wraps(case)
        def test(**arguments):
            size = arguments["size"]
            job = _jobs.pop(size, None) or Job(size)
            job.run(inspect.getfile(case), case.__name__, arguments)
            _jobs[size] = job

        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


class Job:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        address, self._output = f"{self._folder.name}/socket", Path(self._folder.name, "output")
        with socket.socket(socket.AF_UNIX) as listener, self._output.open("w") as output:
            listener.bind(address)
            listener.listen()
            listener.settimeout(SECONDS)
            command = [sys.executable, "-P", __file__, str(size), address]
            self._launcher = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | ENVIRONMENT
            )
            self._ranks = []
            atexit.register(self.close)
            self._ranks += [Connection(listener.accept()[0].detach()) for _ in range(size)]

    def run(self, *case):
        start, busy, failures = self._output.stat().st_size, list(self._ranks), []
        for rank in busy:
            rank.send((os.getcwd(), *case))
        while busy and (ready := wait(busy, 2 if any(failures) else SECONDS)):
            for rank in ready:
                busy.remove(rank)
                failures.append(_answer(rank))
        print(self._output.read_bytes()[start:].decode())
        if busy or any(failures):
            self.close()
            pytest.fail("\n".join(filter(None, failures)) or "It hangs.", pytrace=False)

    def close(self):
        for rank in self._ranks:
            rank.close()
        try:
            self._launcher.wait(5)
        except subprocess.TimeoutExpired:
            self._launcher.send_signal(1)
            self._launcher.wait(SECONDS)
        self._folder.cleanup()


def _answer(rank):
    try:
        return rank.recv()
    except (EOFError, OSError):
        return "A process has died."


def _serve(size, address):
    treadle.Trainer(accelerator="cpu", devices=size).strategy.barrier()
    load = functools.cache(runpy.run_path)
    with Client(address) as tests:
        while (case := _answer(tests)) != "A process has died.":
            folder, file, name, arguments = case
            os.chdir(folder)
            try:
                inspect.unwrap(load(file)[name])(**arguments)
                tests.send(None)
            except BaseException:
                tests.send(traceback.format_exc())


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
