"""Tests of meshes of virtual CPU devices, and of processes connected over loopback."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start_process(*arguments):
    command = [sys.executable, "-m", "tests.devices", *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1])


def run_worker_pair(checkpoint_directory, scenario):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    workers = [
        start_process("run_distributed_worker", index, port, checkpoint_directory, scenario)
        for index in (0, 1)
    ]
    try:
        second_exit_code = workers[1].wait(300)
        return workers[0].wait(300), second_exit_code
    finally:
        for process in workers:
            process.kill()


@pytest.mark.slow
def test_four_device_results_match_single_device():
    assert start_process("check_four_devices").wait() == 0


@pytest.mark.slow
def test_two_process_study_resumes_from_checkpoint_after_sigkill(tmp_path):
    first_exit_code, second_exit_code = run_worker_pair(tmp_path, "killed")
    assert first_exit_code != 0
    assert second_exit_code == -signal.SIGKILL
    assert run_worker_pair(tmp_path, "resumed") == (0, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["0.db"]
