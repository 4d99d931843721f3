import contextlib
import os
import random
import shlex
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest

from streamshard.cli import main
from streamshard.tasks.function import FunctionSource
from streamshard.tasks.index import index
from streamshard.tasks.verify import verify
from streamshard.tasks.write import write
from tests.servers import HttpServer
from tests.tasks.data import list_shards, read_directory, write_numbered

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Return source shards, and the output of an uninterrupted write of them."""
    directory = tmp_path_factory.mktemp("job")
    write_numbered(directory / "in/t-%02d.tar.gz", 4000, max_count=200)
    write(directory / "in", directory / "out/t-%03d.tar", max_count=25, workers=1)
    return directory / "in", read_directory(directory / "out")


def create_arguments(job, out):
    return ["write", str(job[0]), f"{out}/t-%03d.tar", "--max-count", "25", "--workers", "2"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def start_write(job, out, trigger_pattern):
    """Yield a stopped write process and its workers once a file matches `trigger_pattern`. All must exit."""
    command = [sys.executable, "-m", "streamshard", *create_arguments(job, out)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: process.poll() is not None or any(out.glob(trigger_pattern)))
        process.send_signal(signal.SIGSTOP)
        workers = psutil.Process(process.pid).children()
        try:
            yield process, workers
        finally:
            process.send_signal(signal.SIGCONT)
    assert workers
    wait_until(lambda: all(map(has_exited, workers)))


@pytest.mark.parametrize("seed", range(4))
def test_killed_write_resumes_to_identical_output(job, tmp_path, seed):
    rng = random.Random(seed)
    with start_write(job, tmp_path, f"t-{rng.randrange(100):03d}.tar" if seed else ".*/*.done") as (process, workers):
        for killed_process in [process, *workers] if seed % 2 else [process]:
            killed_process.kill()
    assert read_directory(tmp_path) != job[1]
    finished = {path: path.stat().st_ino for path in list_shards(tmp_path) if path.with_suffix(".tar.ssidx").exists()}
    if seed:
        assert "incomplete" in {error.kind for error in verify(tmp_path, workers=1).faults}
        with pytest.raises(FileExistsError, match="unfinished write of other data or with other settings"):
            write(job[0], tmp_path / "t-%03d.tar", max_count=25, seed=1, workers=1)
    assert main(create_arguments(job, tmp_path)) == 0
    assert read_directory(tmp_path) == job[1]
    assert {path: path.stat().st_ino for path in finished} == finished


@pytest.mark.parametrize("event", ["interrupted", "worker process was killed"])
def test_interrupt_or_killed_worker_prints_one_line_and_removes_temporary_files(job, tmp_path, event):
    with start_write(job, tmp_path, "t-005.tar") as (process, workers):
        with pytest.raises(FileExistsError, match="Another write"):
            write(job[0], tmp_path / "t-%03d.tar", overwrite=True, workers=1)
        os.killpg(process.pid, signal.SIGINT) if event == "interrupted" else workers[0].kill()
        process.send_signal(signal.SIGCONT)
        stderr = process.stderr.read()
    assert event in stderr and stderr.count("\n") == 1 and process.returncode > 0, stderr
    assert read_directory(tmp_path).keys() - job[1].keys() == {".t-N.tar.unfinished"}
    assert main(create_arguments(job, tmp_path)) == 0 and read_directory(tmp_path) == job[1]


@pytest.mark.parametrize("call", ["fcntl.flock", "shutil.rmtree"])
def test_interrupt_during_setup_or_cleanup_removes_work_directory(tmp_path, monkeypatch, call):
    def send_interrupt(*_, **__):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(call, send_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_numbered(tmp_path / "t-%d.tar", 3, workers=1)
    assert not list(tmp_path.glob("*.work"))


def run_with_limit(limit, command):
    script = ["sh", "-c", f'ulimit {limit}; exec "$@"', "sh", sys.executable, "-m", "streamshard"]
    return subprocess.run([*script, *command], capture_output=True, text=True)


def test_file_size_limit_error_leaves_no_files(job, tmp_path):
    result = run_with_limit("-f 100", create_arguments(job, tmp_path))
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "File too large" in result.stderr
    assert read_directory(tmp_path) == {}


def test_shard_count_may_exceed_open_file_limit(job, tmp_path):
    write(job[0], tmp_path / "in/t-%03d.tar", max_count=25, workers=1)
    result = run_with_limit("-n 40", create_arguments([tmp_path / "in"], tmp_path / "out"))
    assert result.returncode == 0 and read_directory(tmp_path / "out") == job[1]


def test_resumed_write_does_not_call_function_for_spilled_inputs(tmp_path):
    script = """if True:
        import os
        from streamshard.tasks.function import FunctionSource
        from streamshard.tasks.write import write

        def make(number):
            print(number, flush=True)
            if str(number) == os.environ["DIE_AT"]:
                os.kill(os.getpid(), 9)
            return {"cls": number}

        write(FunctionSource(make, range(10)), "t-%d.tar", workers=1)
    """
    calls = [
        subprocess.run(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            env={**os.environ, "DIE_AT": crash_number},
            capture_output=True,
        )
        for crash_number in ("6", "")
    ]
    assert [list(map(int, call.stdout.split())) for call in calls] == [list(range(7)), [6, 7, 8, 9]]
    assert sorted(read_directory(tmp_path)) == ["t-0.tar", "t-0.tar.ssidx", "t.manifest.json"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=tmp_path_factory.mktemp("dask"), **cluster_options
        ) as c,
        Client(c, set_as_default=False) as client,
    ):
        yield client


def wait_until_idle(client):
    wait_until(lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()))


@contextlib.contextmanager
def interrupt_when(condition):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (wait_until(condition), os.kill(os.getpid(), signal.SIGINT)))
        yield


@pytest.mark.parametrize("kind", ["local processes", "threads", "dask"])
def test_task_error_cancels_other_tasks_before_write_raises(tmp_path, request, kind):
    log = tmp_path / "log"

    def make(number):
        while number == 0 and not log.exists():
            time.sleep(0.001)
        for _ in range(1000 // number):
            with open(log, "a") as file:
                file.write(".")
            time.sleep(0.01)
            yield {"cls": number}

    with ThreadPoolExecutor(2) as executor:
        if kind == "dask":
            executor = request.getfixturevalue("client").get_executor(pure=False)
        options = {"workers": 2} if kind == "local processes" else {"executor": executor}
        with pytest.raises(ZeroDivisionError):
            write(FunctionSource(make, [0, 1]), tmp_path / "out/t-%d.tar", **options)
        samples = len(log.read_text())
        time.sleep(0.1)
    assert len(log.read_text()) == samples < 1000 and read_directory(tmp_path / "out") == {}


def test_write_waits_for_task_that_cannot_be_cancelled(tmp_path):
    started, ended = tmp_path / "begun", tmp_path / "ended"

    def make(number):
        while number == 0 and not started.exists():
            time.sleep(0.001)
        sample = {"cls": 1 // number}
        started.touch(), time.sleep(0.2), ended.touch()
        return sample

    with ProcessPoolExecutor(2) as executor:
        with pytest.raises(ZeroDivisionError):
            write(FunctionSource(make, [0, 1]), tmp_path / "out/t-%d.tar", executor=executor)
        assert ended.exists() and read_directory(tmp_path / "out") == {}


def test_interrupt_terminates_pipe_commands_of_workers(tmp_path):
    pid_file = tmp_path / "pid-0"
    with interrupt_when(lambda: pid_file.exists() and pid_file.read_text()), pytest.raises(KeyboardInterrupt):
        write_numbered(f"pipe:echo $$ > {shlex.quote(str(tmp_path))}/pid-%d; exec sleep 5", 1, workers=2)
    assert not psutil.pid_exists(int(pid_file.read_text()))


def test_interrupt_cancels_dask_task_that_writes_a_shard(client, tmp_path):
    def is_writing_shard():
        stacks = map(traceback.extract_stack, sys._current_frames().values())
        return any(frame.name == "write_shard" for stack in stacks for frame in stack)

    source = FunctionSource(lambda n: {"bin": random.Random(n).randbytes(100_000)}, range(400))
    write(source, tmp_path / "in/t-%d.tar", workers=1)
    out, scheduler = tmp_path / "out", client.scheduler.address
    with interrupt_when(lambda: any(out.glob(".t-0.*.partial"))):
        assert main(["write", str(tmp_path / "in"), f"{out}/t-%d.tar.bz2", "--scheduler", scheduler]) == 130
    assert read_directory(out) == {} and not any(client.run(is_writing_shard).values())
    wait_until_idle(client)
    assert read_directory(out) == {}


@pytest.mark.parametrize("command", [index, verify])
def test_interrupt_cancels_dask_task_that_reads_from_a_server(client, tmp_path, command):
    write_numbered(tmp_path / "t-%d.tar", 10)
    (tmp_path / "t-0.tar.ssidx").unlink()
    with HttpServer(tmp_path, latency=0.1) as server:
        with interrupt_when(lambda: server.requests), pytest.raises(KeyboardInterrupt):
            command(f"{server.url}/t-0.tar", executor=client.get_executor(pure=False))
        final_state = len(server.requests), read_directory(tmp_path)
        wait_until_idle(client)
        assert (len(server.requests), read_directory(tmp_path)) == final_state


def test_dask_output_is_identical_after_worker_is_killed(job, client, tmp_path, capsys):
    def parse_label(sample):
        return {"label": int(sample["cls"])}

    with ThreadPoolExecutor(1) as thread:
        killed_process = min(client.run(os.getpid).values())
        scheduler, out = ["--scheduler", client.scheduler.address], tmp_path / "out"
        running = thread.submit(main, [*create_arguments(job, out)[:-2], *scheduler])
        wait_until(lambda: running.done() or len(list(out.glob("*.tar"))) > 3)
        os.kill(killed_process, signal.SIGKILL)
        assert len(list_shards(out)) < 160
        assert running.result() == 0 and read_directory(out) == job[1]
        (out / "t-000.tar.ssidx").unlink()
        assert main(["index", str(out), *scheduler]) == main(["verify", str(out), *scheduler]) == 0
        assert read_directory(out) == job[1] and "No fault in 4,000 samples" in capsys.readouterr().out
        source = FunctionSource(lambda n: {"__key__": f"k{n}", "cls": n}, range(9))
        write(source, tmp_path / "dask-%d.tar", executor=client.get_executor(pure=False), metadata=parse_label)
    write(source, tmp_path / "here-%d.tar", workers=1, metadata=parse_label)
    for suffix in (".tar", ".tar.ssmeta"):
        assert (tmp_path / f"dask-0{suffix}").read_bytes() == (tmp_path / f"here-0{suffix}").read_bytes()
