"""L-GATr-slim, which works on four-vectors and scalars alone."""
