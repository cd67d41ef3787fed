"""Arrays in, neighbors out: no Dask, no Zarr, no files but the compile cache.

    scan         the way in: one block of queries against slabs of training rows
    costs, pace  what that takes in memory and in time
    distance     the one true distance, from `sums` (or `byte_sums`) over `rows`
    selection    the running top k; `topk` merges finished ones
    plain, tree  the two searches that need no filter
    ladder       chooses among the `filters`, whose `survivors` get the true distance
    *_filter(s)  one bound each, with its proof; those for floats work in a `frame`
    sieve        runs the 8-bit `tiles`, which are generated for each of the `targets`

docs/kernels.md says when each path is taken.
"""
