"""TRANSITION: for `trainer.py`."""

from torchspecs.spec.records import as_record

record_specs = as_record
