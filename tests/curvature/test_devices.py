import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_all(*argument_lists):
    command = [sys.executable, "-m", "tests.curvature.on_devices"]
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, *each], **options) for each in argument_lists]
    try:
        for process in processes:
            _, errors = process.communicate(timeout=400)
            assert process.returncode == 0, errors[-3000:]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_four_devices_give_the_result_of_one_and_exchange_only_sums():
    run_all([])


@pytest.mark.slow
def test_two_processes_over_loopback_give_the_result_of_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    run_all([port, "0"], [port, "1"])
