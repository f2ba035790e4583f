# The shape of MANDALA's model of graphene, with 2s2p1d orbitals: two rounds that update the nodes, then the edges.
# The square of harmonics has no 0o, 1e, 2o or 3e, so the first edge features lack them. `equifuse check` notes the first two.
inputs:
  species: {domain: node, representation: species, width: 1}
  edges: {domain: edge, representation: edge_index}
  vectors: {domain: edge, irreps: 1o}
  reverse: {domain: edge, representation: reverse}

blocks:
  messages:
    inputs: [x, e, harmonics, radial, edges]
    outputs: [messages]
    stages:
      - {id: ends, transform: gather, inputs: [x, edges, e], outputs: [ends]}
      - id: product
        transform: factored_product
        inputs: [ends, harmonics]
        outputs: [product]
        options: {irreps_out: 64x0o+280x0e+32x1o+32x1e+24x2o+24x2e+16x3o+16x3e+8x4e}  # 152 of the 0e are gates.
      - {id: gate, transform: gate, inputs: [product], outputs: [gated]}
      - {id: scale, transform: radial_scale, inputs: [gated, radial], outputs: [messages], options: {hidden: 128, hidden_layers: 3}}

  refinement:
    inputs: [x]
    outputs: [refined]
    options: {layers: 1}
    stages:
      - {id: post, transform: e3mlp, inputs: [x], outputs: [post], options: {layers: $layers}}
      - {id: activation, transform: norm_activation, inputs: [post], outputs: [active]}
      - {id: refine, transform: e3mlp, inputs: [active], outputs: [refined], options: {layers: $layers, variant: resnormact}}

  round:
    inputs: [x, e, harmonics, radial, envelope, edges]
    outputs: [new_x, new_e]
    stages:
      - {id: x_pre, transform: e3mlp, inputs: [x], outputs: [x_pre], options: {layers: 1}}
      - {id: x_messages, transform: messages, inputs: [x_pre, e, harmonics, radial, edges], outputs: [x_messages]}
      - {id: attention, transform: attention, inputs: [x_messages, x_pre, radial, edges, envelope], outputs: [heard]}
      - {id: x, transform: refinement, inputs: [heard], outputs: [new_x]}
      - {id: e_pre, transform: e3mlp, inputs: [e], outputs: [e_pre], options: {layers: 1}}
      - {id: e_messages, transform: messages, inputs: [new_x, e_pre, harmonics, radial, edges], outputs: [e_messages]}
      - {id: e, transform: refinement, inputs: [e_messages], outputs: [new_e]}

stages:
  - {id: harmonics, transform: spherical_harmonics, inputs: [vectors], outputs: [harmonics], options: {lmax: 4}}
  - {id: radial, transform: radial_basis, inputs: [vectors], outputs: [radial], options: {count: 128, cutoff: &cutoff 7}}
  - {id: envelope, transform: envelope, inputs: [vectors], outputs: [envelope], options: {cutoff: *cutoff}}
  - {id: x0, transform: embedding, inputs: [species], outputs: [x0], options: {width: 64}}

  # An edge starts as an embedding of its pair, times its radial functions and the square of its harmonics.
  - id: square
    transform: tensor_square
    inputs: [harmonics]
    outputs: [square]
    options: &hidden {irreps_out: 64x0o+128x0e+32x1o+32x1e+24x2o+24x2e+16x3o+16x3e+8x4e}
  - {id: geometry, transform: concat, inputs: [radial, square], outputs: [geometry]}
  - {id: e0, transform: species_product, inputs: [geometry, species, edges], outputs: [e0], options: {<<: *hidden, width: 32}}

  - {id: round, transform: round, repeat: 2, inputs: [x0, e0, harmonics, radial, envelope, edges], outputs: [x, e]}

  - {id: x_neck, transform: e3mlp, inputs: [x], outputs: [x_neck], options: &neck {layers: 1, activate_last: true}}
  - {id: e_neck, transform: e3mlp, inputs: [e], outputs: [e_neck], options: *neck}
  - {id: onsite, transform: orbital_head, inputs: [x_neck, species], outputs: [onsite], options: &basis {orbitals: [2s2p1d]}}
  - {id: offsite, transform: orbital_head, inputs: [e_neck, species, edges, reverse], outputs: [offsite], options: *basis}
