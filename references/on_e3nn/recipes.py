"""A graph recipe's stages on e3nn and plain PyTorch, as an oracle and as a peer to time against."""

import copy
import math

import torch
from e3nn import o3
from e3nn.nn import Gate
from torch import nn
from torch.nn.functional import one_hot, silu

from references import on_e3nn
from references.on_e3nn.glu import Terms


class Step(nn.Module):
    """``function(*modules, *inputs)``."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


class Sorted(nn.Module):
    """Joins features, with the terms sorted by irrep."""

    def __init__(self, layouts):
        super().__init__()
        self.widths = [[term.dim for term in layout] for layout in layouts]
        self.order = list(sum(layouts, o3.Irreps()).sort().inv)

    def forward(self, *parts):
        terms = [term for x, widths in zip(parts, self.widths, strict=True) for term in x.split(widths, -1)]
        return torch.cat([terms[i] for i in self.order], -1)


def pairs(species, edges, count):
    return species[edges[0]] * count + species[edges[1]]


def radial_basis(stage):
    count, cutoff = stage.basis.out_features, stage.basis.cutoff

    def function(vectors):
        r, n = vectors.norm(dim=1, keepdim=True), torch.arange(count, dtype=vectors.dtype)
        if type(stage.basis).__name__ == "GaussianBasis":
            basis = torch.exp(-0.5 * (r * (count - 1) / cutoff - n) ** 2)
        else:
            basis = math.sqrt(2 / cutoff) * torch.sin((n + 1) * (math.pi / cutoff) * r) / r
        return basis * (1 + torch.cos(r.clamp(max=cutoff) * (math.pi / cutoff))) / 2

    return Step(function)


def gather(stage, irreps):
    def function(join, x, edges, *own):
        return join(*(x.index_select(0, edges[end]) for end in stage.ends), *own)

    return Step(function, Sorted([irreps[0]] * len(stage.ends) + irreps[2:]))


def by_species(source, target, count, on_edges):
    kinds = count**2 if on_edges else count

    def function(product, x, species, edges=None):
        return product(x, one_hot(pairs(species, edges, count) if on_edges else species, kinds).to(x))

    return Step(function, o3.FullyConnectedTensorProduct(source, f"{kinds}x0e", target))


class Weights(nn.Module):
    """``function(*weights, *inputs)``, with weights of the stage's shapes."""

    def __init__(self, function, stage):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(torch.empty_like(x) for x in filled(stage))

    def forward(self, *inputs):
        return self.function(*self.weights, *inputs)


def envelope(stage):
    def function(vectors):
        r = vectors.norm(dim=1, keepdim=True)
        if hasattr(stage.function, "sigma"):
            return torch.exp(-(r**2) / (2 * stage.function.sigma**2))
        return torch.cos(math.pi / 2 * (r / stage.function.cutoff).clamp(max=1)) ** 2

    return Step(function)


def pair_envelope(table, vectors, species, edges):
    (i, j), r = species[edges], vectors.norm(dim=1)
    log_amplitude, log_rate, power, radius, log_softness = ((table[i, j] + table[j, i]) / 2).T
    wall = 1 + torch.exp((r - radius) / log_softness.exp())
    return (log_amplitude.exp() * (1 + r) ** power * torch.exp(-log_rate.exp() * r) / wall)[:, None]


def scale(x, factors):
    """For one factor, or for features that are all scalars."""
    return x * factors.view(len(x), *[1] * (x.ndim - 2), -1)


def species_product(stage, source, target, count):
    """The embedding of each row, and then the full product."""
    width = filled(stage)[0].shape[1]
    product = o3.FullyConnectedTensorProduct(f"{width}x0e", source, target, internal_weights=False, shared_weights=True)
    sizes = [math.prod(path.path_shape[1:]) for path in product.instructions]

    def function(embedding, weight, x, species, edges=None):
        kinds = species if edges is None else pairs(species, edges, count)
        return product(embedding[kinds], x, torch.cat([part.flatten() for part in weight.split(sizes, 1)]))

    return Weights(function, stage)


def attention(stage, source, nodes, radial):
    """Node by node, with each head's linear map on the edges."""
    heads, scores = len(stage.value), stage.query.irreps_out

    def function(query, key, values, messages, x, radial, edges, envelope=None):
        products = query(x)[edges[1]] * key(torch.cat([radial, messages], 1))
        logits = products.unflatten(1, (heads, -1)).sum(2) / math.sqrt(scores.dim / heads)
        logits = logits if envelope is None else logits + envelope.log()
        mapped = torch.stack([value(messages) for value in values], 1)
        arriving = [edges[1] == i for i in range(len(x))]
        return torch.stack([(logits[own].softmax(0)[..., None] * mapped[own]).sum(0).mean(0) for own in arriving])

    values = nn.ModuleList(o3.Linear(source, source) for _ in range(heads))
    return Step(function, o3.Linear(nodes, scores), o3.Linear(radial + source, scores), values)


def translated(transform, stage, specs, out):
    """A module with the stage's parameters, in the same order. It reads the stage's settings, and runs none of it."""
    irreps = [None if spec.irreps is None else o3.Irreps(spec.irreps) for spec in specs]
    on_edges, first = specs[-1].representation == "edge_index", irreps[0]
    match transform:
        case "embedding":
            table, count = nn.Embedding(specs[0].width ** len(specs), out.dim), specs[0].width
            return Step(lambda table, species, edges: table(pairs(species, edges, count)), table) if on_edges else table
        case "spherical_harmonics":
            return o3.SphericalHarmonics(out, True, "component")
        case "radial_basis":
            return radial_basis(stage)
        case "gather":
            return gather(stage, irreps)
        case "factored_product":
            return on_e3nn.FactoredTensorProduct(*irreps, out)
        case "so2_convolution":
            return on_e3nn.SO2Convolution(first, out, stage.radial, mmax=stage.mmax)
        case "so2_gated_convolution":
            return on_e3nn.SO2GatedConvolution(first, stage.irreps_hidden, out, stage.radial)
        case "gate":
            return Gate(out[:1], [silu], f"{out[1:].num_irreps}x0e", [torch.sigmoid], out[1:])
        case "radial_scale":
            return Step(lambda terms, mlp, x, r: terms.scale_copies(x, mlp(r)), Terms(out), copy.deepcopy(stage.mlp))
        case "aggregate":
            return Step(
                lambda x, edges, nodes: x.new_zeros(len(nodes), x.shape[1]).index_add(0, edges[1], x) / stage.divisor
            )
        case "species_linear":
            return by_species(first, out, specs[1].width, on_edges)
        case "graph_norm":
            norm = on_e3nn.GraphNorm(out)
            return Step(lambda norm, x, batch, edges: norm(x, batch[edges[0]]), norm) if on_edges else norm
        case "orbital_head":
            return on_e3nn.OrbitalHead(first, stage.orbitals.species, onsite=stage.onsite)
        case "envelope":
            return envelope(stage)
        case "pair_envelope":
            return Weights(pair_envelope, stage)
        case "scale":
            return Step(scale)
        case "tensor_square":
            return o3.TensorSquare(first, out)
        case "full_product":
            return o3.FullyConnectedTensorProduct(*irreps, out)
        case "species_product":
            return species_product(stage, first, out, specs[1].width)
        case "attention":
            return attention(stage, *irreps[:3])
        case "convolution":
            widths = [layer.in_features for layer in stage.modules() if isinstance(layer, nn.Linear)]
            return on_e3nn.Convolution(*irreps[:2], "+".join({str(ir) for _, ir in out}), widths)
        case "norm_activation":
            return on_e3nn.Radial(out, stage.phi)
        case "irrep_linear":
            return o3.Linear(first, out, biases=stage.bias_numel > 0)
        case "equivariant_glu":
            options = {"invariants": stage.invariants, "bilinear": stage.bilinear is not None}
            return on_e3nn.EquivariantGLU(first, out, stage.gate[0].out_features, **options)
        case "add":
            return Step(torch.add)
        case "concat":
            return Step(lambda *parts: torch.cat(parts, -1))
    raise NotImplementedError(transform)


class OnE3nn(nn.Module):
    """The function of a pipeline, with a copy of its weights. ``weights`` lists them in the pipeline's order."""

    def __init__(self, pipeline):
        super().__init__()
        self.stages, self.outputs, self.transforms = pipeline.wiring.stages, pipeline.wiring.outputs, nn.ModuleDict()
        self.weights = []
        for stage in self.stages:
            ours, specs = pipeline.transforms[stage.id], [pipeline.specs[slot] for slot in stage.inputs]
            theirs = translated(stage.transform, ours, specs, o3.Irreps(pipeline.specs[stage.outputs[0]].irreps))
            self.transforms[stage.id] = theirs
            for target, source in zip(filled(theirs), filled(ours), strict=True):
                target.data = source.detach().clone().view_as(target)
                self.weights.append(target)

    def forward(self, **slots):
        for name, _, inputs, (output,), *_ in self.stages:
            slots[output] = self.transforms[name](*(slots[slot] for slot in inputs))
        return {name: slots[slot] for name, slot in self.outputs.items()}


def filled(module):
    return [weight for weight in module.parameters() if weight.numel()]
