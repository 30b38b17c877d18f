"""The small language in which the kernels' arithmetic is written. Only a compile imports it."""
