"""A Ray instance that talks to nothing but this machine."""

import contextlib
import os
import pathlib
import tempfile


@contextlib.contextmanager
def local_ray(**options):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # With this file in HOME, Ray asks no cloud metadata service.
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        os.environ.update(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="none",
        )
        import ray

        ray.init(address="local", include_dashboard=False, logging_level="ERROR", **options)
        try:
            yield ray
        finally:
            ray.shutdown()
