"""TRANSITION: `benchmarl/paid_dead.py` is to import this from `kernels/scan.py`."""

from torchspecs.kernels.scan import scan_backward

__all__ = ["scan_backward"]
