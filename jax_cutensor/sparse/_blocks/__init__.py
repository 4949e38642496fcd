"""Blocks as values: structures, problems, tables and buffers. None knows of charges."""
