"""Jobs on whole datasets (write, index, verify), as tasks on any `concurrent.futures.Executor`."""
