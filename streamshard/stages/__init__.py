"""Stages that transform, drop, reorder or group the items of their parents."""
