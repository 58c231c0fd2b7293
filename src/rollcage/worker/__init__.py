"""The code that runs in a child process: a worker that answers tasks, or a trial."""
