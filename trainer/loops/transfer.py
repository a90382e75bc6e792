from .steps import transfers_of as transfers_of  # noqa: D100
