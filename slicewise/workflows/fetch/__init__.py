"""`fetch`: download a public data set."""

from slicewise.workflows.fetch.download import PUBLIC_SETS, Fetched, fetch

__all__ = ["PUBLIC_SETS", "Fetched", "fetch"]
