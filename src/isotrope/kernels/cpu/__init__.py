"""The CPU back ends, in Numba and oneDNN."""
