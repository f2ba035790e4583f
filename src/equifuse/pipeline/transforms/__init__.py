"""What a stage may name: the built-in transforms with their sizes, and the registry of users' own."""
