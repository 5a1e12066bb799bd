"""Longboat starts distributed training jobs, keeps them alive and serves their sparse parameters.

`python -m longboat` is the launcher. `State` keeps the training state over failures, `heartbeat()`
and `section()` report progress, `Fleet` is the parameter server's API, and `longboat.config` reads
a submitted job's config.yaml.
"""

import importlib
from typing import TYPE_CHECKING, Any

from longboat import _heartbeat
from longboat._heartbeat import heartbeat, section

if TYPE_CHECKING:
    from longboat._library import FleetError, FleetTimeout, InvalidRequest, TableFull
    from longboat.fleet import Fleet, Resumed
    from longboat.state import InvalidState, State, StateError
    from longboat.tables import DenseTable, SparseTable
    from longboat.tickets import Ticket

__all__ = [
    "DenseTable",
    "Fleet",
    "FleetError",
    "FleetTimeout",
    "InvalidRequest",
    "InvalidState",
    "Resumed",
    "SparseTable",
    "State",
    "StateError",
    "TableFull",
    "Ticket",
    "heartbeat",
    "section",
]

_heartbeat.expect_heartbeats_of_importer()


def __getattr__(name: str) -> Any:
    # On first use, so that `python -m longboat` does not wait for NumPy.
    if name == "config":
        return importlib.import_module("longboat.config")
    if name == "__version__":
        return importlib.import_module("longboat._library").library.lb_version().decode()
    if name not in __all__:
        raise AttributeError(f"module 'longboat' has no attribute {name!r}")
    if "State" in name:
        return getattr(importlib.import_module("longboat.state"), name)
    modules = (
        importlib.import_module(f"longboat.{each}") for each in ("_library", "fleet", "tables")
    )
    return next(getattr(module, name) for module in modules if hasattr(module, name))
