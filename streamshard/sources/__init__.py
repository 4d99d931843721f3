"""Stages without a parent: they read shards, sequences or user-defined iterables."""
