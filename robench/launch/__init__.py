"""Carry out a run: in this process, in one for each device, or on Slurm."""
