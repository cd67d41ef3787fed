"""The stages that find and answer a question. Their rows are written by `pipeline/answer.py`.

nearest  the k nearest rows of each query
within   the rows within a radius of each query, as flat lists
dedup    each row's nearest earlier kept row; `leaves` decides rows in turn
cells    the grouping of rows that comes first on a route with cells
"""
