# Residual updates of node and edge features. The two domains have different rows, so they become two programs.
inputs:
  nodes: {domain: node, irreps: &hidden 32x0e+16x1o+8x2e}
  messages: {domain: node, irreps: 16x0e+16x1o+16x2e}
  edges: {domain: edge, irreps: *hidden}
stages:
  - {id: join, transform: concat, inputs: [nodes, messages], outputs: [joined]}
  - {id: node_norm, transform: rms_norm, inputs: [joined], outputs: [normed], options: {eps: 1e-6}}
  - id: node_mlp
    transform: e3mlp
    inputs: [normed]
    outputs: [change]
    options: {variant: film, irreps_hidden: *hidden, irreps_out: *hidden}
  - {id: node_dropout, transform: irrep_dropout, inputs: [change], outputs: [kept], options: {p: 0.1}}
  - {id: node_skip, transform: add, inputs: [nodes, kept], outputs: [new_nodes]}
  - {id: edge_mlp, transform: glu_feed_forward, inputs: [edges], outputs: [new_edges]}
