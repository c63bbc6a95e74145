"""Leaks and shortcuts in a data set."""
