"""Federation between real sites, over Flower. It needs the extra `flower`."""

import importlib.util
import os

if importlib.util.find_spec("flwr") is None:
    raise ModuleNotFoundError("Real sites need an extra: pip install '.[flower]'", name="flwr")

# Flower reads these when it is imported.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", "1")

from robustlr.flower._coordinate import coordinate, server_app
from robustlr.flower._join import client_app, site
from robustlr.flower._strategy import Strategy
from robustlr.options import CoordinateConfig, SiteConfig

__all__ = ["CoordinateConfig", "SiteConfig", "Strategy", "client_app", "coordinate", "server_app", "site"]
