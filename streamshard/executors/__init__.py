"""Running readers in threads or processes, and moving their batches to a device."""
