"""Old import paths."""  # TRANSITION

from torchspecs.policy.choice import best_choices as best_choices, value_of as value_of
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy as MaskedQPolicy
