# The shape of DeepH-E3, for two species with 2s2p1d orbitals: three rounds that update the nodes, then the edges.
# Its skips start from scalars, so `equifuse check` rightly notes terms of them that are always zero.
inputs:
  species: {domain: node, representation: species, width: 2}
  edges: {domain: edge, representation: edge_index}
  vectors: {domain: edge, irreps: 1o}
  reverse: {domain: edge, representation: reverse}
  batch: {domain: node, representation: batch}

blocks:
  node_update:
    inputs: [x, e, harmonics, radial, species, edges, batch]
    outputs: [updated]
    options: &layouts
      hidden: 64x0e+32x1o+16x2e+8x3o+8x4e
      gated: 128x0e+32x1o+16x2e+8x3o+8x4e  # With one more 0e for each copy of l > 0.
    stages:
      - {id: ends, transform: gather, inputs: [x, edges, e], outputs: [ends]}
      - {id: product, transform: factored_product, inputs: [ends, harmonics], outputs: [product], options: {irreps_out: $gated}}
      - {id: gate, transform: gate, inputs: [product], outputs: [gate]}
      - {id: scale, transform: radial_scale, inputs: [gate, radial], outputs: [scale]}
      - {id: sum, transform: aggregate, inputs: [scale, edges, species], outputs: [sum], options: {divisor: 7}}
      - {id: linear, transform: irrep_linear, inputs: [sum], outputs: [linear], options: {biases: true}}
      - {id: self, transform: species_linear, inputs: [x, species], outputs: [self], options: {irreps_out: $hidden}}
      - {id: both, transform: add, inputs: [linear, self], outputs: [both]}
      - {id: glu, transform: equivariant_glu, inputs: [both], outputs: [glu]}
      - {id: norm, transform: graph_norm, inputs: [glu, batch], outputs: [norm]}
      - {id: skip, transform: irrep_linear, inputs: [x], outputs: [skip], options: {irreps_out: $hidden}}
      - {id: add, transform: add, inputs: [norm, skip], outputs: [updated]}

  edge_update:
    inputs: [x, e, harmonics, radial, edges, batch]
    outputs: [updated]
    options: *layouts
    stages:
      - {id: ends, transform: gather, inputs: [x, edges, e], outputs: [ends]}
      - {id: product, transform: factored_product, inputs: [ends, harmonics], outputs: [product], options: {irreps_out: $gated}}
      - {id: gate, transform: gate, inputs: [product], outputs: [gate]}
      - {id: scale, transform: radial_scale, inputs: [gate, radial], outputs: [scale]}
      - {id: linear, transform: irrep_linear, inputs: [scale], outputs: [linear], options: {biases: true}}
      - {id: norm, transform: graph_norm, inputs: [linear, batch, edges], outputs: [norm]}
      - {id: skip, transform: irrep_linear, inputs: [e], outputs: [skip], options: {irreps_out: $hidden}}
      - {id: add, transform: add, inputs: [norm, skip], outputs: [updated]}

stages:
  - {id: x0, transform: embedding, inputs: [species], outputs: [x0], options: {width: 64}}
  - {id: harmonics, transform: spherical_harmonics, inputs: [vectors], outputs: [harmonics], options: {lmax: 4}}
  - {id: radial, transform: radial_basis, inputs: [vectors], outputs: [radial], options: {count: 64, cutoff: 6}}
  - {id: e0, transform: irrep_linear, inputs: [radial], outputs: [e0], options: {biases: true}}

  - {id: x1, transform: node_update, inputs: [x0, e0, harmonics, radial, species, edges, batch], outputs: [x1]}
  - {id: e1, transform: edge_update, inputs: [x1, e0, harmonics, radial, edges, batch], outputs: [e1]}
  - {id: x2, transform: node_update, inputs: [x1, e1, harmonics, radial, species, edges, batch], outputs: [x2]}
  - {id: e2, transform: edge_update, inputs: [x2, e1, harmonics, radial, edges, batch], outputs: [e2]}
  - {id: x3, transform: node_update, inputs: [x2, e2, harmonics, radial, species, edges, batch], outputs: [x3]}
  - id: e3
    transform: edge_update
    inputs: [x3, e2, harmonics, radial, edges, batch]
    outputs: [e3]
    options:  # Orbital blocks also hold 1e, 2o and 3e.
      hidden: 64x0e+32x1o+8x1e+8x2o+16x2e+8x3o+8x3e+8x4e
      gated: 152x0e+32x1o+8x1e+8x2o+16x2e+8x3o+8x3e+8x4e

  # The edges include one of zero length from each atom to itself, which gives its own block.
  - id: blocks
    transform: orbital_head
    inputs: [e3, species, edges, reverse]
    outputs: [blocks]
    options: {orbitals: [2s2p1d, 2s2p1d]}
