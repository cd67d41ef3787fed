"""The stages that find and answer a question. Their rows are written by `pipeline/answer.py`.

nearest           the k nearest rows of each query
within            the rows within a radius of each query, as flat lists
dedup             each row's nearest earlier kept row; `leaves` decides rows in turn
outliers          each row's k-distance and reach, for the local outlier factor
mend              an earlier result's lists, without the rows that were deleted since
neighbor_columns  columns of the training rows, copied to where those are neighbors
cells             puts the rows into cells, which comes first on a route with those
"""
