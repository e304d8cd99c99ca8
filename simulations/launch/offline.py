"""The environment in which Flower and Ray contact nothing outside this machine or its cluster."""

import os
import site
import sysconfig
from pathlib import Path


def prepare_offline_home(home: Path, ray_address: str | None = None) -> dict[str, str]:
    """Make `home` a private home folder, and return the variables to set for it."""
    host = (ray_address or "localhost:").rpartition(":")[0]
    spans_machines = host not in ("localhost", "127.0.0.1", "[::1]")
    # Without this file Ray asks the cloud metadata addresses, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    flower_home = home / ".flwr"
    flower_home.mkdir(exist_ok=True)
    return {
        "HOME": str(home),
        "FLWR_HOME": str(flower_home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite the name, 0 keeps Ray on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if spans_machines else "0",
        "RAY_ADDRESS": ray_address or "local",
        # A proxy would carry even loopback requests off the machine.
        "NO_PROXY": "*",
        "no_proxy": "*",
        # Packages from `pip install --user` stay where the real home folder is.
        "PYTHONUSERBASE": site.getuserbase(),
        # Flower starts its parts by name, also when its virtual environment is not activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }
