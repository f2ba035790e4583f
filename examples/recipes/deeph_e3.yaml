# The shape of DeepH-E3, for two species with 2s2p1d orbitals: three rounds that update the nodes, then the edges.
# Its skips start from scalars, so `equifuse check` rightly notes terms of them that are always zero.
inputs:
  species: {domain: node, representation: species, width: 2}
  edges: {domain: edge, representation: edge_index}
  vectors: {domain: edge, irreps: 1o}
  reverse: {domain: edge, representation: reverse}
  batch: {domain: node, representation: batch}
stages:
  - {id: x0, transform: embedding, inputs: [species], outputs: [x0], options: {width: 64}}
  - {id: harmonics, transform: spherical_harmonics, inputs: [vectors], outputs: [harmonics], options: {lmax: 4}}
  - {id: radial, transform: radial_basis, inputs: [vectors], outputs: [radial], options: {count: 64, cutoff: 6}}
  - {id: e0, transform: irrep_linear, inputs: [radial], outputs: [e0], options: {biases: true}}

  - {id: x1_ends, transform: gather, inputs: [x0, edges, e0], outputs: [x1_ends]}
  - id: x1_product
    transform: factored_product
    inputs: [x1_ends, harmonics]
    outputs: [x1_product]
    options: &gated {irreps_out: 128x0e+32x1o+16x2e+8x3o+8x4e}
  - {id: x1_gate, transform: gate, inputs: [x1_product], outputs: [x1_gate]}
  - {id: x1_scale, transform: radial_scale, inputs: [x1_gate, radial], outputs: [x1_scale]}
  - {id: x1_sum, transform: aggregate, inputs: [x1_scale, edges, species], outputs: [x1_sum], options: {divisor: 7}}
  - {id: x1_linear, transform: irrep_linear, inputs: [x1_sum], outputs: [x1_linear], options: {biases: true}}
  - id: x1_self
    transform: species_linear
    inputs: [x0, species]
    outputs: [x1_self]
    options: &hidden {irreps_out: 64x0e+32x1o+16x2e+8x3o+8x4e}
  - {id: x1_both, transform: add, inputs: [x1_linear, x1_self], outputs: [x1_both]}
  - {id: x1_glu, transform: equivariant_glu, inputs: [x1_both], outputs: [x1_glu]}
  - {id: x1_norm, transform: graph_norm, inputs: [x1_glu, batch], outputs: [x1_norm]}
  - {id: x1_skip, transform: irrep_linear, inputs: [x0], outputs: [x1_skip], options: *hidden}
  - {id: x1, transform: add, inputs: [x1_norm, x1_skip], outputs: [x1]}

  - {id: e1_ends, transform: gather, inputs: [x1, edges, e0], outputs: [e1_ends]}
  - {id: e1_product, transform: factored_product, inputs: [e1_ends, harmonics], outputs: [e1_product], options: *gated}
  - {id: e1_gate, transform: gate, inputs: [e1_product], outputs: [e1_gate]}
  - {id: e1_scale, transform: radial_scale, inputs: [e1_gate, radial], outputs: [e1_scale]}
  - {id: e1_linear, transform: irrep_linear, inputs: [e1_scale], outputs: [e1_linear], options: {biases: true}}
  - {id: e1_norm, transform: graph_norm, inputs: [e1_linear, batch, edges], outputs: [e1_norm]}
  - {id: e1_skip, transform: irrep_linear, inputs: [e0], outputs: [e1_skip], options: *hidden}
  - {id: e1, transform: add, inputs: [e1_norm, e1_skip], outputs: [e1]}

  - {id: x2_ends, transform: gather, inputs: [x1, edges, e1], outputs: [x2_ends]}
  - {id: x2_product, transform: factored_product, inputs: [x2_ends, harmonics], outputs: [x2_product], options: *gated}
  - {id: x2_gate, transform: gate, inputs: [x2_product], outputs: [x2_gate]}
  - {id: x2_scale, transform: radial_scale, inputs: [x2_gate, radial], outputs: [x2_scale]}
  - {id: x2_sum, transform: aggregate, inputs: [x2_scale, edges, species], outputs: [x2_sum], options: {divisor: 7}}
  - {id: x2_linear, transform: irrep_linear, inputs: [x2_sum], outputs: [x2_linear], options: {biases: true}}
  - {id: x2_self, transform: species_linear, inputs: [x1, species], outputs: [x2_self], options: *hidden}
  - {id: x2_both, transform: add, inputs: [x2_linear, x2_self], outputs: [x2_both]}
  - {id: x2_glu, transform: equivariant_glu, inputs: [x2_both], outputs: [x2_glu]}
  - {id: x2_norm, transform: graph_norm, inputs: [x2_glu, batch], outputs: [x2_norm]}
  - {id: x2_skip, transform: irrep_linear, inputs: [x1], outputs: [x2_skip], options: *hidden}
  - {id: x2, transform: add, inputs: [x2_norm, x2_skip], outputs: [x2]}

  - {id: e2_ends, transform: gather, inputs: [x2, edges, e1], outputs: [e2_ends]}
  - {id: e2_product, transform: factored_product, inputs: [e2_ends, harmonics], outputs: [e2_product], options: *gated}
  - {id: e2_gate, transform: gate, inputs: [e2_product], outputs: [e2_gate]}
  - {id: e2_scale, transform: radial_scale, inputs: [e2_gate, radial], outputs: [e2_scale]}
  - {id: e2_linear, transform: irrep_linear, inputs: [e2_scale], outputs: [e2_linear], options: {biases: true}}
  - {id: e2_norm, transform: graph_norm, inputs: [e2_linear, batch, edges], outputs: [e2_norm]}
  - {id: e2_skip, transform: irrep_linear, inputs: [e1], outputs: [e2_skip], options: *hidden}
  - {id: e2, transform: add, inputs: [e2_norm, e2_skip], outputs: [e2]}

  - {id: x3_ends, transform: gather, inputs: [x2, edges, e2], outputs: [x3_ends]}
  - {id: x3_product, transform: factored_product, inputs: [x3_ends, harmonics], outputs: [x3_product], options: *gated}
  - {id: x3_gate, transform: gate, inputs: [x3_product], outputs: [x3_gate]}
  - {id: x3_scale, transform: radial_scale, inputs: [x3_gate, radial], outputs: [x3_scale]}
  - {id: x3_sum, transform: aggregate, inputs: [x3_scale, edges, species], outputs: [x3_sum], options: {divisor: 7}}
  - {id: x3_linear, transform: irrep_linear, inputs: [x3_sum], outputs: [x3_linear], options: {biases: true}}
  - {id: x3_self, transform: species_linear, inputs: [x2, species], outputs: [x3_self], options: *hidden}
  - {id: x3_both, transform: add, inputs: [x3_linear, x3_self], outputs: [x3_both]}
  - {id: x3_glu, transform: equivariant_glu, inputs: [x3_both], outputs: [x3_glu]}
  - {id: x3_norm, transform: graph_norm, inputs: [x3_glu, batch], outputs: [x3_norm]}
  - {id: x3_skip, transform: irrep_linear, inputs: [x2], outputs: [x3_skip], options: *hidden}
  - {id: x3, transform: add, inputs: [x3_norm, x3_skip], outputs: [x3]}

  - {id: e3_ends, transform: gather, inputs: [x3, edges, e2], outputs: [e3_ends]}
  - id: e3_product
    transform: factored_product
    inputs: [e3_ends, harmonics]
    outputs: [e3_product]
    options: {irreps_out: 152x0e+32x1o+8x1e+8x2o+16x2e+8x3o+8x3e+8x4e}
  - {id: e3_gate, transform: gate, inputs: [e3_product], outputs: [e3_gate]}
  - {id: e3_scale, transform: radial_scale, inputs: [e3_gate, radial], outputs: [e3_scale]}
  - {id: e3_linear, transform: irrep_linear, inputs: [e3_scale], outputs: [e3_linear], options: {biases: true}}
  - {id: e3_norm, transform: graph_norm, inputs: [e3_linear, batch, edges], outputs: [e3_norm]}
  - id: e3_skip
    transform: irrep_linear
    inputs: [e2]
    outputs: [e3_skip]
    options: {irreps_out: 64x0e+32x1o+8x1e+8x2o+16x2e+8x3o+8x3e+8x4e}
  - {id: e3, transform: add, inputs: [e3_norm, e3_skip], outputs: [e3]}

  # The edges include one of zero length from each atom to itself, which gives its own block.
  - id: blocks
    transform: orbital_head
    inputs: [e3, species, edges, reverse]
    outputs: [blocks]
    options: {orbitals: [2s2p1d, 2s2p1d]}
