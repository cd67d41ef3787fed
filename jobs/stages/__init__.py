"""The stages that several commands share, each with what it needs.

inputs   stage TRAIN and QUERY, number their groups, and prepare the training rows
search   find the neighbors of a question, or vote with stored ones
outputs  make the result's store, judge it, and commit it with its side files
"""
