"""Finding the line at which the two sides part, by matching their values and not their names."""
