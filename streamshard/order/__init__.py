"""Arithmetic without I/O: permutations, partitions, remainders and the ends of epochs."""
