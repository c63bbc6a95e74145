"""Plots and offline HTML pages."""
