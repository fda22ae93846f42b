"""The kernels that only training needs: the loss, the optimiser and the copies of master weights."""
