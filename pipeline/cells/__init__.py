"""Cells let a block skip whole tiles: near rows are stored together, and it reads only those that it can use.

forecast       how many cells there are, and what they would skip
trial          tries them on a sample, for that forecast
arranging      the passes that put rows into cells
arranged_rows  rows that are stored cell after cell
scanner        a block of queries against the cells, as a search's task
same_group     the same for a search within groups, whose cells are bundles of groups

The bounds and their proofs are in `kernels/cells`. docs/internals/cells.md has the whole way.
"""
