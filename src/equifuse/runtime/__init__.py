"""From a module call to running programs: tracing, argument checks, autograd and the choice of back end."""
