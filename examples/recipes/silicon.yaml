# From species and edge vectors to the Hamiltonian and the overlap of silicon, with one s and one p shell on each atom.
inputs:
  species: {domain: node, representation: species, width: 1}
  edges: {domain: edge, representation: edge_index}
  vectors: {domain: edge, irreps: 1o}
  reverse: {domain: edge, representation: reverse}
stages:
  - {id: embed, transform: embedding, inputs: [species], outputs: [x0], options: {width: 4}}
  - {id: basis, transform: radial_basis, inputs: [vectors], outputs: [radial], options: {count: 24, cutoff: 7}}
  - {id: near, transform: radial_basis, inputs: [vectors], outputs: [near], options: {count: 10, cutoff: 5.2}}

  # Each atom describes its surroundings. In a tetrahedron of neighbours, the first term that is no scalar is 3o.
  - id: convolve_1
    transform: so2_convolution
    inputs: [near, vectors]
    outputs: [e1]
    options: {irreps_out: 8x0e+8x1o+6x2e+4x3o}
  - {id: sum_1, transform: aggregate, inputs: [e1, edges, species], outputs: [sum_1]}
  - id: glu_1
    transform: equivariant_glu
    inputs: [sum_1]
    outputs: [x1]
    options: &glu {irreps_out: 16x0e+8x1o+4x1e+6x2e+4x3o, bilinear: true, invariants: smooth, hidden: 32}

  # The two ends of each edge meet in its frame, and the atoms sum those messages.
  - {id: ends_2, transform: gather, inputs: [x1, edges], outputs: [ends_2]}
  - id: convolve_2
    transform: so2_convolution
    inputs: [ends_2, vectors, radial]
    outputs: [e2]
    options: &on_edges {irreps_out: 16x0e+8x1o+4x1e+8x2e, mmax: 2}
  - {id: sum_2, transform: aggregate, inputs: [e2, edges, species], outputs: [sum_2], options: {divisor: 4}}
  - {id: join_2, transform: concat, inputs: [sum_2, x1], outputs: [joined_2]}
  - {id: glu_2, transform: equivariant_glu, inputs: [joined_2], outputs: [x2], options: *glu}

  - {id: ends_3, transform: gather, inputs: [x2, edges, e2, radial], outputs: [ends_3]}
  - {id: convolve_3, transform: so2_convolution, inputs: [ends_3, vectors, radial], outputs: [e3], options: *on_edges}
  - {id: H_atoms, role: H, transform: orbital_head, inputs: [x2, species], outputs: [H_atoms], options: &sp {orbitals: [1s1p]}}
  - {id: H_edges, role: H, transform: orbital_head, inputs: [e3, species, edges, reverse], outputs: [H_edges], options: *sp}

  # An overlap depends on its two atoms alone.
  - {id: two_centres, transform: so2_convolution, inputs: [radial, vectors], outputs: [s], options: {irreps_out: 4x0e+2x1o+2x2e}}
  - id: S_atoms
    role: S
    transform: orbital_head
    inputs: [x0, species]
    outputs: [S_atoms]
    options: &overlap {orbitals: [1s1p], two_centre: true}
  - {id: S_edges, role: S, transform: orbital_head, inputs: [s, species, edges, reverse], outputs: [S_edges], options: *overlap}
