"""The attributes in which other libraries' envs and wrappers keep their step limit."""

LIMIT_NAMES = (
    "_max_episode_steps",  # Gymnasium's TimeLimit
    "max_episode_steps",
    "max_steps",
    "max_cycles",  # PettingZoo
)
