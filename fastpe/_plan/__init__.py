"""Works out what a request means in numbers: its frequencies, its waves and the kernels' `Plan`."""
