"""Finding slide files and reading their pixels."""
