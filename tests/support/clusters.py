"""A real Ray cluster of several nodes, which talks to nothing but loopback."""

import os
import secrets
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def ray_cluster():
    """Gives a `ray.cluster_utils.Cluster`, whose head offers no device."""
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()
    with ExitStack() as stack:
        # The paths of Ray's sockets must be short.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        settings = {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            # With this off, Ray binds to loopback on Linux too.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        stack.enter_context(mock.patch.dict(os.environ, settings))
        from ray._private import ray_constants
        from ray._private.node import Node
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was set up"
        # It asks for cloud metadata even with the dashboard and usage statistics off.
        stack.enter_context(mock.patch.object(Node, "start_api_server"))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        # A dead node is noticed in seconds.
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        add_node(cluster, num_cpus=0, include_dashboard=False, _system_config=checks)
        yield cluster


def add_node(cluster, **options):
    return cluster.add_node(node_ip_address="127.0.0.1", no_monitor=True, **options)
