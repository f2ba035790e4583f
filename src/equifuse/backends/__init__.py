"""Back ends run programs. They know no layer and no group."""
