# One gated linear unit, as MANDALA wires it. Its input has no 1e, 2o or 3e, so those outputs are always zero:
# `equifuse check` says so, and what would fill them.
inputs:
  aggregated_1: {domain: node, irreps: 32x0e+32x1o+32x2e+32x3o+32x4e}
stages:
  - id: mlp_1
    transform: equivariant_glu
    inputs: [aggregated_1]
    outputs: [mixed_1]
    options: {irreps_out: 32x0e+16x1o+16x1e+8x2e+8x2o+8x3o+8x3e+4x4e}
outputs: {features: mixed_1}
