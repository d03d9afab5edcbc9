"""The head's work on a GPU as Triton kernels. The matrix products stay with cuBLAS."""
