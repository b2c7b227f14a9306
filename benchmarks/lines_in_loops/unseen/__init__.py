"""Four loops on which the search for the faulty line was not developed.

Each has one file for torch, and one for its port. If the search is changed for a fault in one of them, that
loop no longer shows how the search does on new code.
"""

from benchmarks.lines_in_loops.unseen import cql, dpo, mae, mappo

LOOPS = {
    "MAPPO": mappo.LOOP,
    "CQL": cql.LOOP,
    "DPO": dpo.LOOP,
    "MAE": mae.LOOP,
}
