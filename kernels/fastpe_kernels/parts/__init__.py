"""The straight-line pieces of the kernels, shared by both backends. Imported only to compile."""
