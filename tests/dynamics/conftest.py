import equifuse.o3  # noqa: F401  (lets e3nn 0.4.4 load)
