"""The grouped matmul of a mixture of experts: each tile of rows is multiplied by the matrix of its own expert."""
