"""The page that `view` makes. It has no script, and all text from shards is escaped."""
