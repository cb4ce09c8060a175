"""Workers on Ray. Each slow test starts Ray on the loopback interface, in a subprocess."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from falsifier import Setup

pytest.importorskip("ray")

TWO_NODES = """
import json, tempfile, time
import ray
from falsifier import Setup
from falsifier.runs.cluster import restrict_to_loopback
from falsifier.runs.run import execute_run, build_metadata
from ray._private.node import Node
from ray._private.parameter import RayParams

with restrict_to_loopback() as options, tempfile.TemporaryDirectory() as folder:
    shared = dict(options, num_cpus=1, num_gpus=0, temp_dir=folder, min_worker_port=0, max_worker_port=0)
    head = Node(RayParams(**shared), head=True)
    second = Node(RayParams(**shared, gcs_address=head.gcs_address, node_manager_port=0, include_log_monitor=False))
    with Setup("product.py").spread(ray=head.gcs_address) as subject:
        while len(subject.pool._ready) < 2:  # a node has one CPU, so that is one worker on each
            subject.evaluate_scenes(subject.space.nominal())
        plan = build_metadata(subject, 600, None, None, 0.1, 0, None, None)
        execute_run(subject, plan, None, "calm", False, None)
        calm_losses = subject.pool.loss_count

        def kill_halfway(tally):
            if tally.episodes >= 300 and second.all_processes:
                second.kill_all_processes(check_alive=False, wait=True)
                while all(node["Alive"] for node in ray.nodes()):
                    time.sleep(0.1)

        execute_run(subject, plan, None, "rough", False, kill_halfway)
    print(json.dumps({"address": head.gcs_address, "losses": [calm_losses, subject.pool.loss_count]}))
    head.kill_all_processes(check_alive=False, wait=True)
"""


def test_private_ray_overrides_apply_and_are_restored():
    """Fails if a Ray release removes or stops using a private name that `restrict_to_loopback` overrides. Starts no
    node.
    """
    from ray._private import node, ray_constants, services

    from falsifier.runs.cluster import restrict_to_loopback

    def get_overridden_values():
        return ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server, node.Node.start_monitor, dict(os.environ)

    original = get_overridden_values()
    with restrict_to_loopback():
        assert not ray_constants.ENABLE_RAY_CLUSTER and os.environ["RAY_AUTH_MODE"] == "token"
        assert node.Node.start_api_server is not original[1] and node.Node.start_monitor is not original[2]
    assert get_overridden_values() == original
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    startup_source = inspect.getsource(node.Node.start_head_processes)
    assert "self.start_api_server(" in startup_source and "self.start_monitor(" in startup_source


@pytest.mark.slow
def test_node_loss_does_not_change_result(scenario, read_run_content, start_python, tmp_path):
    Setup(scenario).run(budget=600, out=tmp_path / "alone")
    driver = start_python("-c", TWO_NODES, env={"PAUSE": "0.02"})
    output, errors = driver.communicate(timeout=300)
    assert driver.returncode == 0, errors
    report = json.loads(output.splitlines()[-1])
    assert report["address"].startswith("127.0.0.1:") and report["losses"] == [0, 1]
    assert (
        read_run_content(tmp_path / "alone")
        == read_run_content(tmp_path / "calm")
        == read_run_content(tmp_path / "rough")
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_local_ray_uses_only_loopback(scenario, read_run_content, tmp_path):
    Setup(scenario).run(budget=100, out=tmp_path / "alone")
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg", "-o", "calls"]
    arguments = ["run", scenario, "--budget", "100", "--ray", "local", "--workers", "2", "--out", "ray", "--json"]
    command = [*trace, sys.executable, "-m", "falsifier", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=300)
    assert process.returncode == 0 and json.loads(process.stdout)["episodes"] == 100, process.stderr
    assert read_run_content(tmp_path / "alone") == read_run_content(tmp_path / "ray")
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', (tmp_path / "calls").read_text())
    assert addresses and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
