"""A job's plan is a list of stages, each with the memory and the disk that it needs."""
