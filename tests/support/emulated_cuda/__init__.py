"""A stand-in for NVIDIA's driver, which checks how it is called and runs the kernels' source on the host."""
