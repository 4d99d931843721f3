import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamshard.tasks.runner import open_runner


class RecordingExecutor(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(2)
        self.futures = []

    def submit(self, *arguments):
        self.futures.append(super().submit(*arguments))
        return self.futures[-1]


def create_interrupting_profiler(number):
    """Return a profile function that raises SIGINT at the return of the built-in call `number`."""
    returns = itertools.count()

    def profile(frame, event, function):
        if event == "c_return" and next(returns) == number:
            signal.raise_signal(signal.SIGINT)

    return profile, returns


def test_interrupt_at_any_call_leaves_no_future_locked_or_running(request):
    gc.disable()  # Python drops a Ctrl-C that comes in the finalizer of another test's garbage.
    request.addfinalizer(gc.enable)
    for call_index in itertools.count():
        executor, (profile, returns) = RecordingExecutor(), create_interrupting_profiler(call_index)
        with open_runner(executor, None, False) as runner:
            sys.setprofile(profile)
            try:
                results = runner.map(time.sleep, [0.001] * 2, id)
                sys.setprofile(None)
            except KeyboardInterrupt:
                results = None
            finally:
                sys.setprofile(None)
        done_flags = []
        checker = threading.Thread(target=done_flags.extend, args=((f.done() for f in executor.futures),), daemon=True)
        checker.start(), checker.join(10)
        for future in executor.futures:  # A failure must not hang the test run.
            if future._condition._is_owned():
                future._condition.release()
        executor.shutdown()
        assert done_flags == [True] * len(executor.futures), call_index
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if results is not None:
            break
    assert results == [None, None] and 20 < next(returns) <= call_index


def test_workers_stopped_while_receiving_a_task_print_nothing(capfd):
    for _ in range(10):
        with pytest.raises(ZeroDivisionError), open_runner(None, 3, False) as runner:
            runner.map(len, itertools.repeat(b"\x01\x00\x00\x00" * 2**20), lambda _: 1 / 0)
    assert capfd.readouterr().err == ""


class SlowFinalizer:
    def __init__(self, started_path):
        self.started_path = started_path

    def __del__(self):
        self.started_path.touch()
        time.sleep(30)


def run_blocking_task(item):
    behavior, directory = item
    if behavior == "fails":
        while not (directory / "started").exists():
            time.sleep(0.001)
        raise ZeroDivisionError
    try:
        if behavior == "in a finalizer":
            SlowFinalizer(directory / "started")
        (directory / "started").touch()
        time.sleep(30)
    except SystemExit:
        (directory / "cleaned").touch()
        raise OSError("Cleanup failed.") from None


def test_worker_stopped_in_finalizer_cleans_up(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)  # pytest's own would hide the report.
    with pytest.raises(ZeroDivisionError), open_runner(None, 2, False) as runner:
        runner.map(run_blocking_task, [("in a finalizer", tmp_path), ("fails", tmp_path)], id)
    assert (tmp_path / "cleaned").exists() and capfd.readouterr().err == ""


def test_worker_with_failed_cleanup_starts_no_further_task(tmp_path):
    directories = [tmp_path / name for name in "abc"]
    for directory in directories:
        directory.mkdir()

    def generate_items():
        yield from (("asleep", directory) for directory in directories)
        while not all((directory / "started").exists() for directory in directories[:2]):
            time.sleep(0.001)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), open_runner(None, 2, False) as runner:
        runner.map(run_blocking_task, generate_items(), id)
    assert [(directory / "cleaned").exists() for directory in directories] == [True, True, False]
    assert not (directories[2] / "started").exists()


def test_task_output_is_flushed_after_error():
    script = """if True:
        from streamshard.tasks.runner import open_runner

        def task(number):
            print("at", number)
            return 1 / number

        with open_runner(None, 2, False) as runner:
            runner.map(task, [0], id)
    """
    result = subprocess.run([sys.executable, "-E", "-c", script], capture_output=True, text=True)
    assert result.stdout == "at 0\n" and "ZeroDivisionError" in result.stderr


def test_starting_worker_does_not_receive_sigint():
    script = """if True:
        import os, signal
        from streamshard.tasks.runner import open_runner

        def blocked(_):
            return signal.pthread_sigmask(signal.SIG_BLOCK, [])

        os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT))
        with open_runner(None, 2, False) as runner:
            print(runner.map(blocked, [0], id), blocked(0))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[set()] set()\n", "")
