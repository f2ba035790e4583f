"""Steps of molecular dynamics through ASE, beside Symmetrix-XL and the hosts' own calculators."""
