"""Faster softmaxes for eager mode on the CPU. `benchmarks/categorical.py` measures each one."""
