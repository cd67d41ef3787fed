"""A wide, shallow benchmark. `cases` lists its work, `scripts` has the peers of jobs, and `rows` the data."""
