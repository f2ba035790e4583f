"""The spacetime algebra as 4×4 complex matrices: an oracle that shares no table with equifuse."""

import torch

_PAULI = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], dtype=torch.complex128)
_ONE = torch.eye(4, dtype=torch.complex128)
GAMMA = torch.stack([torch.kron(_PAULI[2], torch.eye(2)), *(torch.kron(1j * _PAULI[1], sigma) for sigma in _PAULI)])
_NAMES = ["", "0", "1", "2", "3", "01", "02", "03", "12", "13", "23", "012", "013", "023", "123", "0123"]
BASIS = torch.stack([torch.linalg.multi_dot([_ONE, _ONE, *(GAMMA[int(i)] for i in name)]) for name in _NAMES])


def matrix(x):
    return torch.einsum("...k,kab->...ab", x.to(BASIS.dtype), BASIS)


def components(m):
    return torch.einsum("kba,...ab->...k", torch.linalg.inv(BASIS), m).real / 4


def transformation(kind):
    """A random boost and rotation, times "identity", "parity" or "time reversal", as a 16×16 matrix on columns."""
    rotor = torch.linalg.matrix_exp(torch.einsum("k,kab->ab", 0.4 * torch.randn(6).to(BASIS.dtype), BASIS[5:11]))
    versor = rotor @ {"identity": _ONE, "parity": GAMMA[0], "time reversal": BASIS[14]}[kind]
    return components(versor @ BASIS @ torch.linalg.inv(versor)).T
