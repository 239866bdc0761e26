"""The PPO trainer and its run folders."""
