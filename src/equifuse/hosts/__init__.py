"""Runs the layers of other libraries, the hosts, on fused kernels. A host is imported only once a model holds it."""
