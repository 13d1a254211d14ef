"""Activations from a model, a store or the user's arrays, as shuffled batches."""
