"""Schedules derived from a kernel's structure, for kernels that no library schedule was written for."""
