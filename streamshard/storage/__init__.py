"""Access to stored bytes: URLs, range requests, retries, caching and compression."""
