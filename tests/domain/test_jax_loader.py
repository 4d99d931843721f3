"""JAX runs in subprocesses, because it must not share a process with tests that fork."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.domain.helpers import write_shard
from tests.ranks import find_free_port
from tests.servers import HttpServer

pytestmark = pytest.mark.skipif(find_spec("jax") is None, reason="needs the jax extra")

SAMPLE_COUNT, ARRAY = 19, np.arange(512 * 512, dtype="f4").reshape(512, 512)


def run_jax_processes(directory, process_count):
    """Return each process's results and the bytes sent by shard name. Each process and mesh reads a separate copy."""
    samples = [
        {
            "x.npy": ARRAY + 100_000 * n,
            "cls": n,
            "unused.npy": ARRAY,
            "w.safetensors": {"b": torch.full((3, 4), n, dtype=torch.bfloat16)},
        }
        for n in range(SAMPLE_COUNT)
    ]
    for name in ("a", "rows-0", "rows-1", "columns-0", "columns-1"):
        write_shard(directory, samples, f"{name}.tar")
    environment = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"--xla_force_host_platform_device_count={8 // process_count}"}
    environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    port, processes = find_free_port(), []
    with HttpServer(directory) as server:
        try:
            for process_index in range(process_count):
                arguments = map(str, (directory, server.url, process_count, process_index, port))
                command = [sys.executable, "-m", "tests.domain.jax_job", *arguments]
                root = Path(__file__).parents[2]
                processes.append(
                    subprocess.Popen(command, cwd=root, env=os.environ | environment, stdout=subprocess.PIPE)
                )
            outputs = [process.communicate(timeout=120)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0] * process_count
        return [json.loads(output.splitlines()[-1]) for output in outputs], server.sent


def test_eight_devices_in_one_process(tmp_path):
    (results,), _ = run_jax_processes(tmp_path, 1)
    for result in results.values():
        assert result["length"] == 3 and result["epochs"][0] != result["epochs"][1]
        for step_labels in result["epochs"]:
            assert [len(step) for step in step_labels] == [8, 8, 3]
            assert sorted(n for step in step_labels for n in step) == list(range(SAMPLE_COUNT))


def test_two_processes_read_only_the_tiles_of_their_devices(tmp_path):
    (first, second), bytes_sent = run_jax_processes(tmp_path, 2)
    assert first["columns"] == second["columns"]
    for epoch in range(2):
        first_steps, second_steps = first["rows"]["epochs"][epoch], second["rows"]["epochs"][epoch]
        assert len(first_steps) == len(second_steps) == 3
        for step_labels in (first_steps + second_steps, first["columns"]["epochs"][epoch]):
            assert sorted(n for step in step_labels for n in step) == list(range(SAMPLE_COUNT))
    for name in ("rows-0", "rows-1", "columns-0", "columns-1"):
        # Half of each array, and at most two further checksum blocks of 32 KB.
        assert 0.45 < bytes_sent[f"{name}.tar"] / (2 * SAMPLE_COUNT * ARRAY.nbytes) < 0.58
