"""Scans on a Ray cluster of two nodes, and prints each result as a line of JSON."""

import json
import os
import threading
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import rollcage
from tests.scanner import targets
from tests.support import eventually

folder, cluster = Path(os.environ["SCAN_FOLDER"]), Cluster()


def add_node(name, **options):
    os.environ["NODE"] = name
    try:
        return cluster.add_node(num_cpus=1, object_store_memory=100 << 20, node_ip_address="127.0.0.1", **options)
    finally:
        del os.environ["NODE"]


def scan(target):
    result = rollcage.scan(target, ray=cluster.address)
    print(json.dumps({name: value for name, value in vars(result).items() if name[0] != "_"}), flush=True)


def kill_when_it_waits(node):
    assert eventually((folder / "waiting").exists, 120)
    cluster.remove_node(node, allow_graceful=False)


try:
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 3}
    add_node("head", include_dashboard=False, _system_config=checks)
    ray.init(cluster.address, log_to_driver=False)  # Later, it might attach itself to the doomed node.
    killer = threading.Thread(target=kill_when_it_waits, args=(add_node("doomed"),))
    killer.start()
    scan("tests.scanner.targets:on_two_nodes")
    killer.join()
    ray.shutdown()
    add_node("sick")
    scan(targets.on_a_sick_node())
finally:
    cluster.shutdown()
