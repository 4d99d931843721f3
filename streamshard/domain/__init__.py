"""The domain split: the ranks of a group read the same samples, and each rank reads only its part of them."""
