"""What a job runs on: this machine's memory and cores, or a Dask cluster."""
