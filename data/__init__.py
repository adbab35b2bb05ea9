"""Slides, tissue, tiles, shards, feature files, tables, annotations, splits and storage."""
