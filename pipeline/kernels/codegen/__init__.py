"""Code generation: writes the kernels' vector code as LLVM IR, and has Numba compile it.

compiler   the decorators that make a function a kernel, or an operation that kernels call
cache      keeps the machine code on disk
sums       the true distance's one order of summation; `byte_sums` gives the same bits for bytes
bit_sums   the true distances of rows of packed bits
tiles      the 8-bit inner loops of the filters; `transposition` lays rows out for them
columns    the inner loops of the KD-tree
projecting the inner loop of PCA's projection
places     puts a row among a query's nearest
cpus       the instructions that each kind of CPU brings to the tiles
simd       the helpers in which the vector code is written
scalars    single operations that Numba lacks
"""
