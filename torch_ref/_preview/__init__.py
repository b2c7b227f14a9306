"""The machinery of the lookaheads: formulas over batches, and a rehearsal of any other optimizer's step."""
