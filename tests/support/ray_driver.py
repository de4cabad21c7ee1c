"""Start a Ray that stays on this machine, and run `ray_script.py` on it. Usage: ray_driver.py RESULT_FILE"""

import contextlib
import io
import os
import pickle
import runpy
import sys
import tempfile
from pathlib import Path

from ranks_manual import snippet_under

HEADERS = {"evaluated": "", "postponed": "from __future__ import annotations\n"}


def start_ray(folder, cpus=1):
    # With the dashboard and usage statistics off, Ray still asks cloud metadata services where it runs,
    # unless it finds a cluster's configuration in the home folder.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=folder,
        RAY_USAGE_STATS_ENABLED="0",
        # On any system, this makes the node's address loopback. Else Ray finds one by a public DNS server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    import ray  # only now, since it reads those variables on import

    ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=0,
        # Where it finds a TPU, Ray asks a metadata service about it.
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    return ray


def main(result_file):
    source = Path(__file__).with_name("ray_script.py").read_text()
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray = start_ray(folder)
        try:
            results = {"addresses": [node["NodeManagerAddress"] for node in ray.nodes()]}
            for style, header in HEADERS.items():
                script = Path(folder, f"{style}.py")
                script.write_text(header + source.partition("\n")[2])
                results[style] = runpy.run_path(str(script), run_name="__main__")["OUTCOMES"]
            manual = Path(folder, "manual.py")
            manual.write_text(snippet_under("On Ray")[0])
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(str(manual), run_name="__main__")
            results["manual"] = printed.getvalue()
        finally:
            ray.shutdown()
    Path(result_file).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
