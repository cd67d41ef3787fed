"""Filters: cheap tests that drop the pairs which cannot be neighbors, each under a proven bound.

interface    what a filter offers, and how one is run over a piece of training rows
chooser      tries the filters that the metric allows, and keeps to the fastest
exact_bytes  the filter for rows of bytes
products     the 8-bit and BLAS filters for the L2 norm; `inner_products` has their bounds under that metric
grid         the 8-bit filter for the L1 and L∞ norms
clustered    gives each tight cluster of queries an 8-bit filter of its own
counts       the filters for hamming and jaccard
quantizing   rounds each row to 8 bits with a step of its own
second_look  bounds a survivor's distance from both sides, so that few need the true one
code_records the form in which a model keeps rows in 8 bits
sieve        takes such codes through the test of `products` and a second look
code_scan    runs the sieve over stored codes, and fetches the floats of the pairs that are left
centering    takes rows to float32 near the origin, for `products` and `grid`
projection   shortens rows with correlated features first
blas_check   whether matrix products are precise enough for the bounds
row_order    finds rows that drift, and scatters them
copies       drops surplus copies of a row, which no bound can
tile_runner  runs the 8-bit tiles over all queries and a piece
refine       gives each surviving pair its true distance
"""
