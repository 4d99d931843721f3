"""The dataset classes, and the compilation of their stages into a plan."""
