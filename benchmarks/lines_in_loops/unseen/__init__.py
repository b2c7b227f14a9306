"""Four loops on which the search for the faulty line was not developed.

Each has one file for torch, and one for its port. If the search is changed for a fault in one of them, that
loop no longer shows how the search does on new code.
"""

from benchmarks.lines_in_loops.unseen import ddpg, diffusion, fixmatch, reinforce

LOOPS = {
    "DDPG": ddpg.LOOP,
    "REINFORCE": reinforce.LOOP,
    "diffusion": diffusion.LOOP,
    "FixMatch": fixmatch.LOOP,
}
