"""Device-specific code: array placement, the compile cache, and fast paths for CPU and GPU.

A fast path gives the same result as the textbook formula, up to rounding. Inside
`with jaxnn.plain():` ("plain mode"), the fast paths are turned off.
"""
