# The readout of examples/hamiltonian.py: a GLU, then a linear map, since a GLU at the end would saturate its gates.
# The layouts are those of the oxygen block of water. The example replaces them with those of its atoms and edges.
inputs:
  descriptors: {domain: block, irreps: 8x0e+9x1o+3x1e+4x2o+10x2e+7x3o+2x3e+5x4e}
stages:
  - id: glu
    transform: equivariant_glu
    inputs: [descriptors]
    outputs: [mixed]
    options:
      irreps_out: 16x0e+16x1o+16x1e+16x2o+16x2e+16x3o+16x3e+16x4e
      hidden: 32
  - id: linear
    transform: irrep_linear
    inputs: [mixed]
    outputs: [coefficients]
    options:
      irreps_out: 14x0e+16x1o+5x1e+4x2o+11x2e+4x3o+1x3e+1x4e
      biases: true
