import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from streamshard.errors import ShardError
from streamshard.storage.prefetch import CHUNK_SIZE
from streamshard.storage.store import Storage
from tests.storage.conftest import read_stream


@pytest.mark.parametrize("command", ["echo data; exit 3", "(exit 3) | cat", "sh -c 'exit 3' --token hush"])
def test_exit_status_is_checked(command):
    with pytest.raises(ShardError, match="exit status 3") as caught:
        read_stream(Storage().open(f"pipe:{command}"))
    assert "hush" not in str(caught.value)


def test_closing_early_kills_whole_command():
    with Storage().open(f"pipe:sleep 60 & echo $$ $!; head -c {CHUNK_SIZE} /dev/zero; wait").stream() as stream:
        shell, sleeper = (psutil.Process(int(pid)) for pid in stream.read(100).split(b"\n")[0].split())
    assert not shell.is_running()
    for survivor in psutil.wait_procs([sleeper], timeout=0.5)[1]:
        assert survivor.status() == psutil.STATUS_ZOMBIE  # A container's first process may not reap orphans.


def test_failed_upload_command_is_an_error():
    output = Storage().create("pipe:cat >/dev/null; exit 4")
    output.write(b"data")
    with pytest.raises(ShardError, match="exit status 4"):
        output.commit()


@pytest.mark.parametrize(
    "use", [lambda url: Storage().open(url).read(0, 1), lambda url: Storage().write_object(url, b"")]
)
def test_interrupt_during_start_kills_command(monkeypatch, use):
    started = []

    class Interrupted(subprocess.Popen):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            started.append(self)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        use("pipe:sleep 5")
    assert [process.returncode for process in started] == [-signal.SIGKILL]


def test_writer_closed_at_interpreter_exit_runs_its_command(tmp_path):
    script = """if True:
        import streamshard as ss

        def sink():
            with ss.TarWriter("pipe:cat > first.tar") as writer:
                writer.write({"__key__": "a", "cls": 1})
            writer = ss.TarWriter("pipe:cat > last.tar")
            writer.write({"__key__": "a", "cls": 1})
            try:
                yield
            finally:
                writer.close()

        next(suspended := sink())
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "last.tar").read_bytes() == (tmp_path / "first.tar").read_bytes()


@pytest.mark.parametrize("stall", ["sleep 60", "echo data; sleep 60", "exec >&-; sleep 60"])
def test_explicit_timeout_kills_stalled_command(tmp_path, stall):
    with pytest.raises(ShardError, match=r"no output for timeout=0\.3"):
        read_stream(Storage(timeout=0.3).open(f"pipe:echo $$ > {tmp_path}/pid; {stall}"))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_timeout_limits_silence_and_not_duration():
    blob = Storage(timeout=1).open("pipe:for i in 1 2 3 4 5 6; do printf $i; sleep 0.2; done")
    assert read_stream(blob) == b"123456"
