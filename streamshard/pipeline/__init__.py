"""The stage protocol: keys, chunks, states, streams, and what they share at run time."""
