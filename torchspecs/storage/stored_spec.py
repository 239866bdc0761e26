"""TRANSITION"""

from torchspecs.spec.records import from_record


def stored_spec(content):
    return from_record(content["specs"])
