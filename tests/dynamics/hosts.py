"""Small models of each host, and their hosts' own calculators in float64."""

import copy
import warnings
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from equifuse.dynamics.importing.loading import copied
from references.hosts import mace
from references.precision import host_dtype
from tests.dynamics import model_files

NUMBERS, SYMBOLS = [1, 8, 12, 20], ["H", "O", "Mg", "Ca"]
SMALL = {"r_max": 4.0, "hidden_irreps": "8x0e+8x1o", "max_ell": 2, "radial_MLP": [16, 16], "avg_num_neighbors": 20.0}


def small_mace(**options):
    built = mace.model(numbers=NUMBERS, **SMALL | options)
    built.atomic_energies_fn.atomic_energies.uniform_(-5000, -1000)
    built.scale_shift.scale.uniform_(0.5, 1.5)
    built.scale_shift.shift.normal_()
    return built


def _non_linear_mace():
    from mace.modules import NonLinearBiasReadoutBlock

    return small_mace(
        first="ResidualNonLinear",
        later="ResidualNonLinear",
        apply_cutoff=False,
        use_agnostic_product=True,
        use_last_readout_only=True,
        readout_cls=NonLinearBiasReadoutBlock,
        heads=["first", "second"],
    )


def omol(**options):
    """It embeds one feature of each type."""
    specs = {
        "total_spin": {"type": "continuous", "per": "graph", "in_dim": 1, "emb_dim": 4},
        "total_charge": {"type": "categorical", "per": "graph", "num_classes": 9, "offset": 4, "emb_dim": 6},
    }
    blocks = {"first": "ResidualNonLinear", "later": "ResidualNonLinear", "edge_irreps": "4x0e+4x1o"}
    return small_mace(**blocks, embedding_specs=specs, correlation=2, apply_cutoff=False, **options)


def _sevennet(modal):
    from sevenn import _const, model_build

    config = copy.deepcopy(_const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG) | {
        "cutoff": 4.0,
        "channel": 8,
        "lmax": 2,
        "num_convolution_layer": 3,
        "weight_nn_hidden_neurons": [16],
        "conv_denominator": 3.0,
        "_number_of_species": len(NUMBERS),
        "_type_map": {number: i for i, number in enumerate(NUMBERS)},
        "shift": [-1.0, -2.0, -3.0, -4.0],
        "scale": [1.0, 2.0, 3.0, 4.0],
    }
    if modal:
        config |= dict.fromkeys(["use_modal_node_embedding", "use_modal_self_inter_intro", "use_modality"], True)
        config |= dict.fromkeys(["use_modal_self_inter_outro", "use_modal_output_block", "use_modal_wise_shift"], True)
        config |= {"_modal_map": {"first": 0, "second": 1}, "_number_of_modalities": 2, "use_modal_wise_scale": False}
        config |= {"shift": {"first": -1.0, "second": -2.0}, "is_parity": False, "self_connection_type": "linear"}
        config |= {"cutoff_function": {"cutoff_function_name": "XPLOR", "cutoff_on": 3.5}}
    return model_build.build_E3_equivariant_model(config)


def _framework(name, weights=None, **options):
    from nequip.utils.global_state import set_global_state

    set_global_state()
    shared = {
        "seed": 0,
        "model_dtype": "float64",
        "r_max": 4.0,
        "type_names": SYMBOLS,
        "l_max": 2,
        "avg_num_neighbors": 10.0,
        "per_type_energy_scales": dict(zip(SYMBOLS, [1.0, 2.0, 3.0, 4.0], strict=True)),
        "per_type_energy_shifts": dict(zip(SYMBOLS, [-1.0, -2.0, -3.0, -4.0], strict=True)),
    }
    if name == "nequip":
        from nequip.model import NequIPGNNModel

        built = NequIPGNNModel(**shared | {"num_layers": 3, "num_features": 8, "radial_mlp_width": 16} | options)
    else:
        from allegro.model import AllegroModel

        embed = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}
        sizes = {"radial_chemical_embed": embed, "num_scalar_features": 16, "num_tensor_features": 4}
        built = AllegroModel(**shared | sizes | options)
    if weights is not None:
        built.load_state_dict(weights.state_dict())
    return built


BY_SPECIES = {
    "avg_num_neighbors": dict(zip(SYMBOLS, [5.0, 10.0, 15.0, 20.0], strict=True)),
    "per_edge_type_cutoff": {"O": {"Mg": 3.0}, "H": 2.5},
    "pair_potential": {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": SYMBOLS},
}
SPLINES = {"_target_": "allegro.nn.TwoBodySplineScalarEmbed", "num_splines": 8, "spline_span": 6}
BALANCED = {"num_experts": 0, "ff_type": "grid", "mmax": 1, "chg_spin_emb_type": "pos_emb"}
BALANCED |= {"charge_balanced_channels": [0, 1], "spin_balanced_channels": [3]}
BUILDERS = {
    "mace": small_mace,
    "mace-density": lambda: small_mace(**mace.DENSITY, num_interactions=3, correlation=2),
    "mace-heads": _non_linear_mace,
    "mace-omol": omol,
    "mace-attention": partial(small_mace, later="AttResidual", correlation=2),
    "sevenn": lambda: _sevennet(modal=False),
    "sevenn-heads": lambda: _sevennet(modal=True),
    "nequip": partial(_framework, "nequip"),
    "nequip-species": partial(_framework, "nequip", readout_mlp_hidden_layers_depth=1, parity=False, **BY_SPECIES),
    "allegro": partial(_framework, "allegro"),
    "allegro-splines": partial(_framework, "allegro", radial_chemical_embed=SPLINES),
    "allegro-species": partial(_framework, "allegro", num_layers=3, tp_path_channel_coupling=False, **BY_SPECIES),
    "fairchem-experts": partial(model_files.small_uma, "experts", wrapper="DatasetSpecificMoEWrapper"),
    "fairchem-balanced": partial(model_files.small_uma, "balanced", BALANCED, mean=0.7),
    "nequix": partial(model_files.small_nequix, "plain"),
}


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


def cases(*names):
    return [pytest.param(name, marks=needs(name.partition("-")[0])) for name in names]


def head_of(name):
    if name.startswith("fairchem"):
        return "omol"
    return "second" if name.endswith("heads") else None


@cache
def model(name):
    torch.manual_seed(0)
    with host_dtype(torch.float64):
        built = BUILDERS[name]()
    return built.double() if isinstance(built, torch.nn.Module) else built  # Or else a file.


@cache
def stock(name, dtype="float64"):
    if name.startswith("fairchem"):
        return model_files.fairchem_calculator(model(name), head_of(name), dtype)
    if name.startswith("nequix"):
        return model_files.nequix_calculator(model(name), dtype)
    with host_dtype(torch.float64):
        if name.startswith(("nequip", "allegro")):  # They keep some tensors in float64 either way.
            return stock_calculator(name, BUILDERS[name](model_dtype=dtype, weights=model(name)), dtype)
        return stock_calculator(name, copied(model(name)).to(getattr(torch, dtype)), dtype)


def stock_calculator(name, model, dtype):
    if name.startswith("mace"):
        from mace.calculators import MACECalculator

        return MACECalculator(models=model, default_dtype=dtype, head=head_of(name))
    if name.startswith("sevenn"):
        from sevenn.calculator import SevenNetCalculator

        calculator = SevenNetCalculator(model, "model_instance", "cpu", modal=head_of(name))
        if dtype == "float64":
            _widen_sevennet(model.double())
        return calculator
    from nequip.data import transforms
    from nequip.integrations.ase import NequIPCalculator

    steps = [transforms.ChemicalSpeciesToAtomTypeMapper(SYMBOLS), transforms.NeighborListTransform(r_max=4.0)]
    return NequIPCalculator(model.eval(), "cpu", transforms=steps)


def _widen_sevennet(model):
    """SevenNet makes its inputs and its one-hot rows in float32."""

    def widen(module, inputs):
        (data,) = inputs
        for key in list(data.keys()):
            if torch.is_tensor(data[key]) and data[key].dtype == torch.float32:
                data[key] = data[key].double()

    for module in (model, *model.children()):
        module.register_forward_pre_hook(widen)


def results(calculator, atoms):
    atoms = atoms.copy()
    atoms.calc = calculator
    with host_dtype(torch.float64), torch.jit.optimized_execution(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {"forces": atoms.get_forces(), "energy": np.array(atoms.get_potential_energy())}
        if "energies" in calculator.results:
            found["energies"] = np.ravel(calculator.results["energies"])
        return found | ({"stress": atoms.get_stress()} if atoms.pbc.all() else {})
