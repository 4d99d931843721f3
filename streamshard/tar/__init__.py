"""The format: headers, samples, index and writers."""
