"""`policy.act` and `policy.value`, which repeat on a simulator's own values what training did.

calls.py         whose observations were given
observations.py  finds each entry, and entries.py reads it with the adapters' codec
masks.py         reads the mask with the env's own reader
replay.py        builds the group's `Batch`, runs the actor, and writes the simulator's action
row_wise.py      whether some agents can be asked without the others, by data_flow.py
memory.py        recurrent states and past frames
positions.py     OpenSpiel's states, and the guide of a search
"""
