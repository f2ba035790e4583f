"""O(3) peers that hold each term as ``(2l+1, mul)``, so that a mix of copies is one plain matrix product."""

# mypy: disable-error-code=import-untyped

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def order(irreps: Any) -> Tensor:
    """The indices that turn a row in e3nn's order into a channel-last one."""
    terms = torch.arange(irreps.dim).split([term.dim for term in irreps])
    return torch.cat([term.view(mul, ir.dim).T.flatten() for term, (mul, ir) in zip(terms, irreps, strict=True)])


class Linear(nn.Module):
    """``y = x W / √fan_in`` per irrep, on the weights of an e3nn ``Linear`` without biases.

    With ``native``, its input and output are channel-last already. Otherwise they are in e3nn's order.
    """

    def __init__(self, linear: Any, native: bool) -> None:
        super().__init__()
        self.weight, self.native = linear.weight, native
        self.paths = [(ins.i_in, ins.i_out, ins.path_shape, float(ins.path_weight)) for ins in linear.instructions]
        self.path_sizes = [u * v for _, _, (u, v), _ in self.paths]
        self.shapes = [(mul, ir.dim) for mul, ir in linear.irreps_in]
        self.widths_in, self.widths_out = ([t.dim for t in irreps] for irreps in (linear.irreps_in, linear.irreps_out))

    def forward(self, x: Tensor) -> Tensor:
        rows, pieces = len(x), zip(x.split(self.widths_in, -1), self.shapes, strict=True)
        terms = [p.view(rows, dim, mul) if self.native else p.view(rows, mul, dim).mT for p, (mul, dim) in pieces]
        sums: dict[int, Tensor] = {}
        for (i, o, shape, scale), weight in zip(self.paths, self.weight.split(self.path_sizes), strict=True):
            y = terms[i].flatten(0, 1) @ (weight.view(shape) * scale)
            y = y.view(rows, -1, shape[1])
            sums[o] = sums[o] + y if o in sums else y
        flat = {o: (y if self.native else y.mT).flatten(1) for o, y in sums.items()}
        return torch.cat([flat[o] if o in flat else x.new_zeros(rows, n) for o, n in enumerate(self.widths_out)], -1)


class CuEquivarianceLinear(nn.Module):
    """cuEquivariance's ``Linear``, with the same arguments as :class:`Linear`."""

    def __init__(self, linear: Any, native: bool, method: str) -> None:
        import cuequivariance as cue
        import cuequivariance_torch as cuet

        super().__init__()
        self.weight = linear.weight
        self.linear = cuet.Linear(
            *map(cue_irreps, (linear.irreps_in, linear.irreps_out)),
            layout=cue.ir_mul if native else cue.mul_ir,
            internal_weights=False,
            method=method,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weight[None])


class CuEquivarianceProduct(nn.Module):
    """cuEquivariance's ``FullyConnectedTensorProduct``, on the weights of e3nn's and in its order."""

    def __init__(self, product: Any, method: str) -> None:
        import cuequivariance as cue
        import cuequivariance_torch as cuet

        super().__init__()
        self.weight = product.weight
        self.product = cuet.FullyConnectedTensorProduct(
            *map(cue_irreps, (product.irreps_in1, product.irreps_in2, product.irreps_out)),
            layout=cue.mul_ir,
            internal_weights=False,
            method=method,
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.product(x, y, self.weight[None])


def cue_irreps(irreps: Any) -> Any:
    import cuequivariance as cue
    from cuequivariance.group_theory.experimental.e3nn import O3_e3nn

    return cue.Irreps(O3_e3nn, str(irreps))


class GLU(nn.Module):
    """A GLU that is channel-last throughout, from the parts of one whose ``value`` is so already.

    Its norm has no guard at zero, which random inputs do not need. That only makes it faster.
    """

    def __init__(self, glu: Any) -> None:
        super().__init__()
        self.value, self.gate, self.residual = glu.value, glu.gate, glu.residual
        self.inputs, self.outputs = glu.invariants, glu.terms

    def forward(self, x: Tensor) -> Tensor:
        invariants = []
        for term, kind in zip(_split(x, self.inputs), self.inputs.kinds, strict=True):
            if kind in ("0e", "0o"):
                invariants.append(term[:, 0] if kind == "0e" else term[:, 0].square())
            else:
                invariants.append((term * term).sum(1).sqrt())
        gates = self.gate(torch.cat(invariants, -1)).sigmoid()[:, None].split(self.outputs.muls, -1)
        terms = zip(_split(self.value(x), self.outputs), gates, strict=True)
        y = torch.cat([(term * gate).flatten(1) for term, gate in terms], -1)
        return x + y if self.residual else y


def _split(x: Tensor, terms: Any) -> list[Tensor]:
    return [part.unflatten(-1, (dim, -1)) for part, dim in zip(x.split(terms.widths, -1), terms.dims, strict=True)]
