"""From batches to weights: recipes, the step, the loop and checkpoints."""
