"""Programs as real processes that share one import of torch and transformers, which is most of the time to start."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "transformers.models.llama.modeling_llama"])


def _become(arguments, folder, environment, logs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # as in a fresh interpreter
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_CREAT), number)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Program:
    """What `python ARGUMENTS` would run. Variables that those libraries read at import have no effect on it."""

    def __init__(self, *arguments, cwd=None, env=None):
        self._arguments = list(map(str, arguments))
        self._logs = tempfile.TemporaryDirectory()
        place = cwd or Path.cwd(), os.environ | (env or {}), Path(self._logs.name)
        self._process = CONTEXT.Process(target=_become, args=(self._arguments, *place))
        self._process.start()
        self.pid = self._process.pid

    def finish(self, seconds=900):
        """Its exit status and output. It is killed if it takes longer."""
        self._process.join(seconds)
        self._process.kill()
        self._process.join()
        with self._logs as logs:
            output = [Path(logs, name).read_text() for name in ("out", "err")]
        return subprocess.CompletedProcess(self._arguments, self._process.exitcode, *output)
