"""The pieces of the stage `dedup` that move rows.

records    rows on their way into another order
decisions  the duplicates on their way back into the order of the rows
copies     finds the rows at distance 0, by their hashes
ranks      the order in which `--prefer` has the rows decided
ranked     a copy of the rows in that order
parts      rows that are stored again: those that a leaf keeps, or a stretch of that copy
sizes      what the shuffles take, for the plan
"""
