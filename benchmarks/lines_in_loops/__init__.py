"""Training loops in torch with right ports to JAX, in which `__main__.py` plants faults.

`loop.py` says what a loop has to provide. The search for the faulty line was developed on the loops in
`development`, and not on those in `unseen`.
"""
