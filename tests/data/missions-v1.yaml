version: 1
strategy: cycle
pinned:
  agent_0: north
missions:
  north:
    start: [0.0, -0.8]
    goal: [0.0, 0.8]
  south:
    start: [0.25, 0.8]
    goal: [0.25, -0.8]
  café:
    start: [-0.8, 0.1]
    goal: [0.8, 0.1]
