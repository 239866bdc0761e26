"""Old import paths."""  # TRANSITION

from torchspecs.torchrl.policies.stochastic import MaskedPolicy as MaskedPolicy
