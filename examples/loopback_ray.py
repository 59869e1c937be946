"""A Ray instance that talks to nothing but this machine. Tests and benchmarks use it too.

By default Ray probes an outside address, asks cloud metadata services and reports usage.
"""

import contextlib
import os
import pathlib
import tempfile
from unittest import mock


@contextlib.contextmanager
def loopback_environment():
    """Enter this before Ray is imported."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # With this file in HOME, Ray asks no cloud metadata service.
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(
            os.environ,
            HF_HOME=os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface"),
            HOME=home,
            RAY_TMPDIR=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="none",
        ):
            yield


@contextlib.contextmanager
def local_ray(**options):
    with loopback_environment():
        import ray

        ray.init(address="local", include_dashboard=False, logging_level="ERROR", **options)
        try:
            yield ray
        finally:
            ray.shutdown()
