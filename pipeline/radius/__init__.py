"""A search for every row within a radius gives lists of any length.

estimate  how many pairs there will be, from a sample
tiles     the tasks that find the pairs, and spill them by query
ordering  sorts the pairs of some queries, however many they are
lists     from the pairs of each bucket to one array of all, in order
"""
