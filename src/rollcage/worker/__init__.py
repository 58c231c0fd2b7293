"""Holds the code that runs in a child process, which is either a worker that answers tasks or a trial."""
