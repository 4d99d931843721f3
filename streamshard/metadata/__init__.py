"""Per-sample columns in Parquet, and queries on them."""
