# The point-wise half of an L-GATr block, then a head that gives one multivector and one scalar per particle.
inputs:
  particles: {domain: particle, mv_channels: 16, s_channels: 32, subgroup: true}
stages:
  - {id: norm, transform: equi_layer_norm, inputs: [particles], outputs: [normed]}
  - {id: mlp, transform: geo_mlp, inputs: [normed], outputs: [change], options: {mlp_ratio: 2}}
  - {id: skip, transform: add, inputs: [particles, change], outputs: [updated]}
  - id: gate
    transform: multivector_glu
    inputs: [updated]
    outputs: [gated]
    options: {out_mv_channels: 4, out_s_channels: 8}
  - id: head
    transform: equi_linear
    inputs: [gated]
    outputs: [scores]
    options: {out_mv_channels: 1, out_s_channels: 1}
outputs: [updated, scores]
