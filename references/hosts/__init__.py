"""Other libraries' models. Each function imports its library itself, since no environment has them all."""
