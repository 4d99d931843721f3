"""Ranks, and their communication through the store of torch.distributed."""
