# From species and edge vectors to the blocks of a Fock matrix, for O and H in a minimal basis.
inputs:
  species: {domain: node, representation: species, width: 2}
  edges: {domain: edge, representation: edge_index}
  vectors: {domain: edge, irreps: 1o}
  reverse: {domain: edge, representation: reverse}
stages:
  - {id: embed, transform: embedding, inputs: [species], outputs: [x0], options: {width: 16}}
  - {id: basis, transform: radial_basis, inputs: [vectors], outputs: [radial], options: {count: 24, cutoff: 9, basis: bessel}}

  # Each round: both ends' features meet in the edge's frame, the messages are summed, and a GLU follows.
  - {id: ends_1, transform: gather, inputs: [x0, edges], outputs: [ends_1]}
  - id: convolve_1
    transform: so2_convolution
    inputs: [ends_1, vectors, radial]
    outputs: [e1]
    options: {irreps_out: &first 32x0e+16x1o+8x2e}
  - {id: sum_1, transform: aggregate, inputs: [e1, edges, species], outputs: [sum_1], options: {divisor: 2}}
  - {id: self_1, transform: species_linear, inputs: [x0, species], outputs: [own_1], options: {irreps_out: 32x0e}}
  - {id: join_1, transform: concat, inputs: [sum_1, own_1], outputs: [joined_1]}
  - id: glu_1
    transform: equivariant_glu
    inputs: [joined_1]
    outputs: [x1]
    options: &glu {irreps_out: &hidden 32x0e+16x1o+8x1e+8x2e, bilinear: true, invariants: smooth, hidden: 64}

  - {id: ends_2, transform: gather, inputs: [x1, edges, e1], outputs: [ends_2]}
  - id: convolve_2
    transform: so2_convolution
    inputs: [ends_2, vectors, radial]
    outputs: [e2]
    options: {irreps_out: *hidden}
  - {id: sum_2, transform: aggregate, inputs: [e2, edges, species], outputs: [sum_2], options: {divisor: 2}}
  - {id: self_2, transform: species_linear, inputs: [x1, species], outputs: [own_2]}
  - {id: join_2, transform: concat, inputs: [sum_2, own_2], outputs: [joined_2]}
  - {id: glu_2, transform: equivariant_glu, inputs: [joined_2], outputs: [x2], options: *glu}

  - {id: ends_3, transform: gather, inputs: [x2, edges, e2], outputs: [ends_3]}
  - id: convolve_3
    transform: so2_convolution
    inputs: [ends_3, vectors, radial]
    outputs: [e3]
    options: {irreps_out: *hidden}

  - {id: on_atoms, transform: orbital_head, inputs: [x2, species], outputs: [onsite], options: &basis {orbitals: [2s1p, 1s]}}
  - {id: on_edges, transform: orbital_head, inputs: [e3, species, edges, reverse], outputs: [offsite], options: *basis}
outputs: [onsite, offsite]
