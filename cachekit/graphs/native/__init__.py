"""A recorded step as native code for a CPU. `graph.py` is the way in."""
