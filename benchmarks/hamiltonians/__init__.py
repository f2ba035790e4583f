"""Training steps of Hamiltonian networks and their layers, on the edges of 64 silicon atoms."""
