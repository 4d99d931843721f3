"""WebLoader: merging the readers, equal steps, and checkpoints."""
