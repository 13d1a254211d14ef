"""Images and sounds, as rows of ids that pass through the same pipeline as text."""
