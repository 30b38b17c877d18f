"""fastpe's kernels: addresses, strides and numbers in. Private to fastpe, with no stable API."""
