"""TRANSITION: stored policies name this module, until the migrations map it."""

from torchspecs.observations.layer import _UnderOldNames as _UnderOldNames
