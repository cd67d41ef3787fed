"""Cells: groups of near rows, each with bounds that can prove it too far from a query.

partition   what every way of cutting space into cells offers
boxes       cuts along single features, for rows of few dimensions and any norm
centers     cells around centers, for clustered rows under euclidean and cosine
cell_scan   one block of queries against only the cells that it cannot rule out
visits      searches runs of rows, each for its own few or many queries, such as those of its group
checks      a check word for each row, so that any run of rows can be read alone
"""

# A scan's room for pairs of a query and a cell. Here, so that the planner need not load Numba.
PAIRS_A_QUERY, LEAST_PAIRS = 16, 2**18
