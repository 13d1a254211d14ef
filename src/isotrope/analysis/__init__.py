"""Putting an SAE to use: from text to latents, and from latents to what they mean and do."""
