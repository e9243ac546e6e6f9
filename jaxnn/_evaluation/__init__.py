"""Tiles, streams and shards a data set through a model."""
