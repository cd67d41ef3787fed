"""The runner, which takes a job to its committed output, with the side files, gates and holds."""
