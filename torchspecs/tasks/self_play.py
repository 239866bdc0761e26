"""PPO's settings for board and card games."""

ANY_GAME: dict[str, object] = {
    "frames": 500_000,
    "num_envs": 64,
    "steps": 64,
    "minibatch": 512,
    "epochs": 2,
    "entropy": 0.05,
}
# A high entropy keeps both sides blundering, so that the policy meets odd positions and learns to
# punish them. A low gamma prefers the quick win, and a low lmbda keeps the blunders out of targets.
_SHORT_GAME = {"num_envs": 256, "minibatch": 256, "lr": 3e-3, "lmbda": 0.5, "entropy": 0.4}
CONNECT_FOUR: dict[str, object] = {**_SHORT_GAME, "steps": 24, "epochs": 1, "gamma": 0.85}
TIC_TAC_TOE: dict[str, object] = {
    **_SHORT_GAME,
    "frames": 600_000,
    "steps": 16,
    "epochs": 2,
    "gamma": 0.9,
    "hidden": (128, 128),
}
