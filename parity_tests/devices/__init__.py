"""Accelerators, simulated on the CPU. Nothing here needs one, or has run on one."""
