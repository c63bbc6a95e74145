"""The `slicewise` command: parsing and printing only."""
