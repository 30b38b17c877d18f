"""The PyTorch integration. It is imported only once a tensor has been seen."""
