"""The laws of layers, for `testing.check_layer`. Each yields the ways in which it is broken."""
