"""A model keeps its rows in 8 bits too, so that a batch reads those and fetches only a few rows' floats.

sizes    which rows get codes, and what those take in disk and memory
making   the pass that makes them
scanner  a block of queries against them, as a search's task

The records and the search are in `kernels/filters`. docs/internals/codes.md has the whole way.
"""
