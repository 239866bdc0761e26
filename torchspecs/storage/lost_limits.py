"""TRANSITION"""

from torchspecs.spec.records import from_record
from torchspecs.storage.fit import Trained, record_hooks as record_hooks, require_limits
from torchspecs.torchrl.spec import spec_of


def check_limits(content, env, hooks):
    require_limits(Trained(from_record(content["specs"])), spec_of(env))
