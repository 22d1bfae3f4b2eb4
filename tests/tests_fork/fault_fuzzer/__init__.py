"""Runs random programs with bad batches, and finds where they lose data, state or a checkpoint.

    make fuzz-faults ARGS="0 1000"  # the seeds from 0 to 999
    make fuzz-faults ARGS="17 18"   # reproduce a reported program

`scenario.py` generates a program, `loops.py` runs it on the fork, `reference.py` computes the expected result in plain
PyTorch, and `checks.py` compares the two. The `elastic_*.py` modules do the same for every twentieth seed, whose job
changes its world size, batch size and accumulation between restarts.
"""
