"""The search of arrays in memory: rows in, neighbors out. It knows neither Dask nor Zarr.

    scan            the way in: one block of queries against slabs of training rows
    metric          the table of metrics, and the fast paths that each allows
    distance        the one true distance of each metric, as a `formula`
    sphere          the unit vectors and the arcs of haversine
    topk            finished neighbors and their merging
    collector       takes the rows that a scan finds: `running_topk` the k nearest, `running_pairs` all near
    finds           what a block has found, through many scans; `tags` keeps it from its own groups
    pair_sort       puts the pairs within a radius in order
    thinning        keeps only the first of near rows
    hashing         proposes the rows that are equal
    substrings      an index for hamming within a few bits
    plain, kdtree   the two searches that need no filter
    kdtree_build    makes a slab's tree; `kdtree_choice` says which slabs get one
    kdtree_index    one tree of all rows, which any number of searches share; `kdtree_sweep` is its fast way
    filters/        the searches that first drop most pairs under a proven bound
    cells/          groups of near rows, which a block of queries can rule out whole
    sparse/         the search of sparse rows, through an inverted index
    codegen/        the vector code, its compiler and its cache
    costs           a scan's memory and time, for the planner; `timing` compares the paths on this CPU
    rows            the form in which kernels take rows; `byte_narrowing` finds bytes in wider dtypes
    one_hot         encodes a table's categories, and fills its gaps
    scratch         buffers that a scan reuses
    file_reads      many small reads of an open file, without the GIL

docs/internals/kernels.md says when each path is taken, and extending.md how to add a metric or a CPU.
"""
