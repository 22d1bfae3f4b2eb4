"""Runs random clean programs on the fork and on the real release, and finds where they differ.

    make fuzz ARGS="0 2000"                        # the seeds from 0 to 1999
    make fuzz ARGS="17 18 --variants use_sam_optimizer,accumulate_gradients"  # reproduce a reported program

A program is a base training run with several of the variants in `variants/` applied. `compare.py` defines the allowed
differences. A program is discarded if it fails on upstream, or if an explicit strategy does not support it.
"""
