"""Every operation in standard array operations, for devices and libraries with no kernel."""
