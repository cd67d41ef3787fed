"""`compute=False`: a search or a prediction as a Dask graph, which its caller computes."""
