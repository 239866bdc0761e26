"""Unity ML-Agents envs."""

from torchspecs.envs.unity.adapter import UnityEnv as UnityEnv  # Where old pickles look.
