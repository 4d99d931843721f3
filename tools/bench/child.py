"""Runs a function in a new process, and returns its result."""

import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from importlib import import_module

from tools.bench.environments import ROOT, UnavailableError, get_child_environment, get_interpreter

_TIMEOUT_SECONDS = 900


def call_in_subprocess(peer, function, *arguments):
    """Call `function` in the environment of `peer`, or in this one for None. Raises `UnavailableError` on failure."""
    command = [get_interpreter(peer) if peer else sys.executable, "-m", __name__]
    # Files instead of pipes, because an orphaned worker would keep a pipe open.
    with tempfile.NamedTemporaryFile() as message, tempfile.TemporaryFile("w+") as log:
        pickle.dump((function, arguments), message)
        message.flush()
        options = {"cwd": ROOT, "env": get_child_environment(), "stdout": log, "stderr": log, "start_new_session": True}
        with subprocess.Popen([*command, message.name], **options) as process:
            try:
                process.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                raise UnavailableError(f"no result after {_TIMEOUT_SECONDS} s") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            log.seek(0)
            print(output := log.read().strip(), file=sys.stderr)
            errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE)
            raise UnavailableError(errors[-1][:200] if errors else f"exit status {process.returncode}")
        message.seek(0)
        return pickle.load(message)


def measure_entry(section, row_name, entry_name, shards):
    """Run one entry. It is looked up by name, because entries contain lambdas and cannot be pickled."""
    (row,) = [row for row in import_module(section).ROWS if row.name == row_name]
    (entry,) = [entry for entry in row.entries if entry.name == entry_name]
    for module in entry.imports:
        import_module(module)
    warnings.simplefilter("ignore")
    return entry.measure(shards)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # The best setting for every contender that uses a DataLoader.
    with open(sys.argv[1], "r+b") as file:
        function, arguments = pickle.load(file)
        result = function(*arguments)
        file.seek(0)
        pickle.dump(result, file)
        file.flush()
    # A normal exit unloads torch, which takes as long as some of the epochs.
    os._exit(0)
