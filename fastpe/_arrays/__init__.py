"""One adapter for each array library, and a registry that chooses among them."""
