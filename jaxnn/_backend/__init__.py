"""Devices, and the kernels and rules on sizes of each kind of device."""
