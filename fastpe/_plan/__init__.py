"""What a request means in numbers: frequencies, waves and the kernels' `Plan`."""
