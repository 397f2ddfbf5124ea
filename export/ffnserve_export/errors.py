class ExportError(ValueError):
    """A module cannot be exported, or its export does not compute what it does."""
