"""The loops on which the search for the faulty line was developed.

Five are in `short.py`. Each of the others has one file for torch, and one for its port.
"""

from benchmarks.lines_in_loops.development import (
    a2c,
    c51,
    ddpg,
    diffusion,
    fixmatch,
    gan,
    impala,
    iql,
    next_token,
    reinforce,
    sac,
    short,
    two_towers,
    vae,
)

LOOPS = {
    **short.LOOPS,
    "SAC": sac.LOOP,
    "A2C": a2c.LOOP,
    "C51": c51.LOOP,
    "GAN": gan.LOOP,
    "next token": next_token.LOOP,
    "IQL": iql.LOOP,
    "IMPALA": impala.LOOP,
    "VAE": vae.LOOP,
    "two towers": two_towers.LOOP,
    "DDPG": ddpg.LOOP,
    "REINFORCE": reinforce.LOOP,
    "diffusion": diffusion.LOOP,
    "FixMatch": fixmatch.LOOP,
}
