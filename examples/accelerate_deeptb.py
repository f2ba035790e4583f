"""Adapters for another library: after `import accelerate_deeptb`, `equifuse.accelerate` converts DeePTB's SLEM.

An adapter is mixed into its host's class, reads the host's attributes, and states the host's function as an equation.
`accelerate` compares the two on random inputs, and leaves a module alone if they differ. Nothing here imports DeePTB.
"""

from collections.abc import Callable
from typing import Any

import torch
from e3nn.math import normalize2mom
from torch import Tensor

from equifuse import EdgeIndex, ScalarLayout, Scalars, o3, parameter, trace
from equifuse.hosts import Adapter, Equation, adapts, attempt, plain, run
from equifuse.o3.so2 import FrameFeatures, Order

Random = Callable[..., Tensor]
SILU_GAIN = normalize2mom(torch.nn.functional.silu).cst
YZX = [1, 2, 0]  # DeePTB's order of the axes


def so2_linear(layer: Any, x: o3.Features, vectors: o3.Features, latents: Scalars | None = None) -> o3.Features:
    """DeePTB's weights are complex, so its SO(2) convolution keeps rotations only."""
    frame = o3.Frame(vectors, reflections=False)
    local = frame.enter(x)
    scales = trace(layer.radial_emb.net, latents) if layer.radial_emb else 1
    if layer.front:  # The radial scales go on the narrower side.
        local *= scales
    real, imaginary = {Order(0): parameter(layer, "fc_m0.weight").T}, {}
    for m, mixer in enumerate(layer.m_linear, 1):
        weight, half = parameter(mixer, "fc.weight"), mixer.num_out_channel
        real[Order(m)], imaginary[Order(m)] = weight[:half].T, weight[half:].T
    y: FrameFeatures = local.mix(real).add_bias(parameter(layer, "fc_m0.bias")) + local.turned().mix(imaginary)
    return frame.leave(y if layer.front else y * scales, layer.irreps_out)


@adapts("dptb.nn.SO2_Linear")
class SO2Linear(Adapter):
    ranks = (1, 1, 1)

    def forward(self, x: Tensor, R: Tensor, latents: Tensor | None = None) -> Tensor:
        y = attempt(self, x, R[:, YZX], latents if self.radial_emb else None)
        return super().forward(x, R, latents) if y is None else y

    def equation(self) -> Equation:
        latents = ScalarLayout(self.latent_dim) if self.radial_emb else ScalarLayout(0, optional=True)
        layouts = {"x": o3.Layout(self.irreps_in), "R": o3.Layout("1o"), "latents": latents}
        return Equation(lambda *inputs: so2_linear(self, *inputs), layouts)

    def example(self, random: Random) -> tuple[Any, ...]:
        """The host's code works in place, so it has no gradient for the vectors to compare with."""
        return random(5, self.irreps_in.dim), random(5, 3).detach(), random(5, self.latent_dim or 0)


@adapts("dptb.nn.SeperableLayerNorm")
class SeparableNorm(Adapter):
    def forward(self, x: Tensor) -> Tensor:
        return run(self, super().forward, x)

    def equation(self) -> Equation:
        if not (self.affine and self.std_balance_degrees and self.normalization == "component"):
            raise ValueError("it has other options than SLEM's")

        def even(x: o3.Features) -> Scalars:
            centred = x.scalars() - x.scalars().mean()
            return centred / ((centred * centred).sum().clamp(min=1e-30).apply("sqrt") + self.eps)

        def equation(x: o3.Features) -> o3.Features:
            others = x.on("0e", lambda scalars: scalars * 0)
            size = (others.dot(others) * parameter(self, "balance_degree_weight")).sum() + self.eps
            y = x.on(lambda ir: ir != (0, 1), lambda rest: rest / size.apply("sqrt")).on("0e", even)
            return (y * parameter(self, "affine_weight")[0]).add_bias(parameter(self, "affine_bias")[0])

        return Equation(equation, {"x": o3.Layout(self.irreps)})


@adapts("dptb.nn.ScalarMLPFunction")
class ScalarMLP(Adapter):
    """The host keeps no record of its activation. With any but SiLU, the comparison fails and it stays as it is."""

    def forward(self, x: Tensor) -> Tensor:
        return run(self, super().forward, x)

    def equation(self) -> Equation:
        if any(self._forward.children()):
            raise ValueError("it has dropout or a batch norm")

        def equation(x: Scalars) -> Scalars:
            for i, _ in enumerate(self._forward.parameters()):
                x = x.apply("silu") * SILU_GAIN if i else x
                x = (x * len(x) ** -0.5) @ parameter(self._forward, f"_weight_{i}")
            return x

        return Equation(equation, {"x": ScalarLayout(self.in_features)})


class Update(Adapter):
    """What SLEM's three updates share. Each becomes one pass over the active edges, gathers and sums included."""

    def message(self, parts: list[o3.Features], vectors: o3.Features, latents: Scalars) -> o3.Features:
        z = so2_linear(plain(self, "tp", "dptb.nn.SO2_Linear"), o3.Features.concat(parts), vectors, latents)
        return trace(self.lin_post, trace(self.activation, z))

    def weighted(self, weighter: str, x: o3.Features, weights: Scalars) -> o3.Features:
        layer = plain(self, weighter, "dptb.nn.E3ElementLinear")
        scales, shifts = weights.split([layer.num_scales, layer.num_shifts])
        return (x * scales).add_bias(shifts)

    def blended(self, new: Any, old: Any) -> Any:
        ratio = Scalars.of(parameter(self, "_res_update_params")).apply("sigmoid")
        return (new * ratio + old) * (1 / (ratio * ratio + 1).apply("sqrt"))

    def layouts(self, nodes: o3.Irreps, **on_edges: Any) -> dict[str, Any]:
        if not self.res_update:
            raise ValueError("it has no residual update")
        on_edges = {"vectors": "1o", "latents": f"{self.tp.latent_dim}x0e", **on_edges}
        layouts = {name: o3.Layout(irreps, rows="edges") for name, irreps in on_edges.items()}
        return {"nodes": o3.Layout(nodes), "edges": EdgeIndex(), **layouts}

    def on_active(
        self, nodes: Tensor, edge_index: Tensor, vectors: Tensor, latents: Tensor, active: Tensor, *others: Tensor
    ) -> Any:
        return attempt(
            self, nodes, edge_index[:, active], vectors[active][:, YZX], latents.index_select(0, active), *others
        )

    def graph(self, random: Random) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The latents, edges and vectors of 3 nodes and 5 edges, and the 4 that are active."""
        edge_index = torch.tensor([[0, 1, 2, 2, 1], [1, 0, 0, 1, 2]])
        return random(5, self.tp.latent_dim), edge_index, random(5, 3).detach(), torch.tensor([0, 1, 3, 4])


@adapts("dptb.nn.embedding.slem.UpdateNode")
class UpdateNode(Update):
    ranks = (1, 0, 1, 1, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        latents, nodes, hidden, _, _, edge_index, vectors, active = inputs
        y = self.on_active(nodes, edge_index, vectors, latents, active, hidden)
        return super().forward(*inputs) if y is None else y

    def equation(self) -> Equation:
        def equation(nodes: Any, edges: Any, vectors: Any, latents: Any, hidden: Any) -> o3.Features:
            message = self.message([edges.source.gather(trace(self.sln, nodes)), hidden], vectors, latents)
            total = edges.source.sum(self.weighted("_env_weighter", message, trace(self.env_embed_mlps, latents)))
            return self.blended(total * parameter(self, "env_sum_normalizations", ()), trace(self.linear_res, nodes))

        return Equation(equation, self.layouts(self.irreps_in, hidden=self.irreps_hidden))

    def example(self, random: Random) -> tuple[Any, ...]:
        latents, edge_index, vectors, active = self.graph(random)
        nodes, hidden = random(3, self.irreps_in.dim), random(4, self.irreps_hidden.dim)
        return latents, nodes, hidden, None, None, edge_index, vectors, active


@adapts("dptb.nn.embedding.slem.UpdateEdge")
class UpdateEdge(Update):
    ranks = (1, 0, 1, 1, 1, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        latents, nodes, hidden, old, edge_index, vectors, active = inputs
        y = self.on_active(nodes, edge_index, vectors, latents, active, hidden, old)
        return super().forward(*inputs) if y is None else y

    def equation(self) -> Equation:
        def equation(nodes: Any, edges: Any, vectors: Any, latents: Any, hidden: Any, old: Any) -> o3.Features:
            message = self.message([edges.source.gather(nodes), hidden, edges.target.gather(nodes)], vectors, latents)
            new = self.weighted("_edge_weighter", message, trace(self.edge_embed_mlps, latents))
            return self.blended(new, trace(self.linear_res, old))

        return Equation(equation, self.layouts(self.irreps_in, hidden=self.irreps_hidden, old=self.irreps_in))

    def example(self, random: Random) -> tuple[Any, ...]:
        latents, *graph = self.graph(random)
        width = self.irreps_in.dim
        return latents, random(3, width), random(4, self.irreps_hidden.dim), random(4, width), *graph


@adapts("dptb.nn.embedding.slem.UpdateHidden")
class UpdateHidden(Update):
    ranks = (1, 0, 1, 1, 1, 1, 1)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        latents, nodes, hidden, one_hot, edge_index, vectors, cutoffs, active = inputs
        y = self.on_active(nodes, edge_index, vectors, latents, active, hidden, cutoffs[active, None], one_hot)
        return super().forward(*inputs) if y is None else (y[0], latents.index_copy(0, active, y[1]))

    @property
    def species(self) -> int:
        return (self.latents.in_features - self.latents.out_features - self.irreps_hidden_out[0].dim) // 2

    def equation(self) -> Equation:
        def equation(
            nodes: Any, edges: Any, vectors: Any, latents: Any, hidden: Any, cutoffs: Any, one_hot: Any
        ) -> Any:
            message = self.message([edges.source.gather(nodes), trace(self.sln, hidden)], vectors, latents)
            new = self.weighted("_hid_weighter", message, trace(self.hid_embed_mlps, trace(self.ln, latents)))
            first, last = edges.source.gather(one_hot), edges.target.gather(one_hot)
            new_latents = trace(
                self.latents, Scalars.concat([first, trace(self.ln_o, latents), message.scalars(), last])
            )
            hidden = self.blended(new, trace(self.linear_res, hidden))
            return hidden, self.blended(new_latents * cutoffs.scalars(), latents.scalars())

        layouts = self.layouts(self.irreps_fea, hidden=self.irreps_hidden_in, cutoffs="0e")
        return Equation(equation, layouts | {"one_hot": ScalarLayout(self.species)})

    def example(self, random: Random) -> tuple[Any, ...]:
        latents, edge_index, vectors, active = self.graph(random)
        nodes, hidden = random(3, self.irreps_fea.dim), random(4, self.irreps_hidden_in.dim)
        return latents, nodes, hidden, random(3, self.species), edge_index, vectors, random(5), active
