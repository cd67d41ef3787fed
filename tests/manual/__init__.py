"""The tools that keep the manual current. `tests/end_to_end/test_docs.py` fails when one has to be run.

reference  writes the pages of the commands and of the Python API
examples   runs a page's examples, and compares what they print with what the page shows
pictures   takes the pictures of the report, the map and the notebook view
"""
