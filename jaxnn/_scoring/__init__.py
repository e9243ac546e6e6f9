"""Takes a data set through a model, in tiles."""
