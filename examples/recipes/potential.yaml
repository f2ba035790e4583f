# A force field for water: two convolutions, each followed by a GLU. Loading it gives an equifuse.Potential.
potential:
  elements: [H, O]
  cutoff: &cutoff 5.0

blocks:
  interaction:
    inputs: [x, harmonics, radial, edges]
    outputs: [updated]
    stages:
      - {id: messages, transform: convolution, inputs: [x, harmonics, radial, edges], outputs: [sum], options: {hidden: 32}}
      - {id: both, transform: concat, inputs: [x, sum], outputs: [both]}
      - id: glu
        transform: equivariant_glu
        inputs: [both]
        outputs: [updated]
        options: {irreps_out: 16x0e+16x1o+8x2e, invariants: smooth}

stages:
  - {id: embedding, transform: embedding, inputs: [species], outputs: [x0], options: {width: 16}}
  - {id: harmonics, transform: spherical_harmonics, inputs: [vectors], outputs: [harmonics]}
  - {id: radial, transform: radial_basis, inputs: [vectors], outputs: [radial], options: {basis: bessel, count: 8, cutoff: *cutoff}}
  - {id: layer, transform: interaction, repeat: 2, inputs: [x0, harmonics, radial, edges], outputs: [x]}
  - {id: energy, transform: irrep_linear, inputs: [x], outputs: [energy], options: {irreps_out: 1x0e}}
