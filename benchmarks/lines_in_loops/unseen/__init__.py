"""Five loops on which the search for the faulty line was not developed.

Each has one file for torch, and one for its port. If the search is changed for a fault in one of them, that
loop no longer shows how the search does on new code.
"""

from benchmarks.lines_in_loops.unseen import a2c, c51, gan, next_token, sac

LOOPS = {
    "SAC": sac.LOOP,
    "A2C": a2c.LOOP,
    "C51": c51.LOOP,
    "GAN": gan.LOOP,
    "next token": next_token.LOOP,
}
