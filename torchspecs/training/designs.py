"""TRANSITION: import these from `training.network_config`."""

from torchspecs.training.network_config import (
    NetworkConfigs as Designs,
    common_kind,
    network_records as design_records,
    networks_of as designs_of,
    stored_networks as stored_designs,
)

__all__ = ["Designs", "common_kind", "design_records", "designs_of", "stored_designs"]
