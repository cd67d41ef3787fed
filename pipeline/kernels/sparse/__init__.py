"""Searches of sparse rows, whose time and memory follow the nonzeros.

`distance` gives a pair the bits that its dense twin gets, with `splice` where one row is far longer.
`overlaps` has the bounds, by which `inverted` spares most pairs that distance; `disjoint` orders the pairs
that share nothing. `scan` takes a block of queries through slabs of training rows.
"""
