"""Types, arrays, checks and sums, on which all the rest is built."""
