"""The environment variables that we read to tell where we run, and those that we set for our Ray process.

Ray reads most of its variables once, when it is imported.
"""

import gc
import importlib
import os
import secrets
import site
import socket
import sys
import tempfile
from pathlib import Path

from orchestrator.installation import PACKAGE_FOLDER

USERS_HOME = "ORCHESTRATOR_USERS_HOME"
USERS_THREADS = "ORCHESTRATOR_USERS_THREADS"
CHOSEN_GPUS = "ORCHESTRATOR_CHOSEN_GPUS"
"""On a Ray of our own, the host's CUDA_VISIBLE_DEVICES as it was before Ray gave each worker another."""

_SOCKET_PATH_BYTES = 107 if sys.platform == "linux" else 103
_QUIET_TRAIN = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "RAY_COLOR_PREFIX": "0",
    "PYTHONUNBUFFERED": "1",
}
# Only a dashboard would read what these collect, and each time they wake they hold up a step.
_NO_TELEMETRY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_report_worker_backlog_interval_ms": "5000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_debug_dump_period_milliseconds": "0",
}
# These look after objects, idle workers and an autoscaler, of which we have next to none, up to ten times a second.
_SELDOM = dict.fromkeys(
    (
        "RAY_raylet_check_gc_period_milliseconds",
        "RAY_local_fs_monitor_interval_ms",
        "RAY_free_objects_period_milliseconds",
        "RAY_gcs_pull_resource_loads_period_milliseconds",
    ),
    "10000",
) | {"RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0"}  # it then looks for new log files twice a second


def on_private_ray() -> bool:
    return USERS_HOME in os.environ


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def in_slurm_job() -> bool:
    # A Ray cluster that was started under SLURM hands these variables down to jobs that are not SLURM's.
    return "SLURM_JOB_ID" in os.environ and not in_ray_job()


def cluster_environment() -> dict[str, str]:
    """The variables for joining the user's cluster, with the user's own token."""
    # One thread, as Ray gives a worker. A fork would hear of it too late.
    environment = dict(os.environ) | _QUIET_TRAIN | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or "1"}
    paths = [str(Path(path).absolute()) for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    package_root = str(PACKAGE_FOLDER.parent)
    if package_root not in (*site.getsitepackages(), site.getusersitepackages()):
        paths.insert(0, package_root)
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


def private_environment(scratch: Path) -> dict[str, str]:
    """The variables for a Ray that listens on loopback only, admits only us, and reaches out to nothing."""
    # A Ray head asks the clouds' metadata addresses where it runs, unless its home folder has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    loopback = socket.if_indextoname(1)
    environment = cluster_environment()
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH"):
        environment.pop(name, None)
    return (
        _NO_TELEMETRY
        | _SELDOM
        | environment
        | {
            "HOME": str(scratch),
            USERS_HOME: str(Path.home()),
            USERS_THREADS: os.environ.get("OMP_NUM_THREADS", ""),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this confines Ray to loopback on Linux too
            "RAY_worker_niceness": "0",  # by default, workers give way to Ray's housekeeping
            "RAY_enable_worker_prestart": "0",  # those would not be forks, and so of no use
            "RAY_prestart_worker_first_driver": "0",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
    )


def folder_for_sockets(added_bytes: int) -> str:
    """A temporary folder whose path, with `added_bytes` more, is short enough for a Unix socket."""
    usual = tempfile.gettempdir()
    short = (path for path in (usual, "/tmp", "/var/tmp") if len(os.fsencode(path)) + added_bytes <= _SOCKET_PATH_BYTES)
    return next((path for path in short if os.access(path, os.W_OK)), usual)


def preload(*modules: str) -> None:
    """Import large modules with the garbage collector off. Only for a process that is ours."""
    # The collector would take a fifth of their time, find nothing, and go through it all again at the exit.
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
