"""Other people's models. Each runs in the environment of requirements/hosts.txt or requirements/e3nn-0.4.txt."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.package import PackageExporter, PackageImporter

import equifuse
from references.hosts import fields, sevennet
from references.structures import crystal
from tests.dynamics.hosts import needs
from tests.hosts.agreement import assert_close, assert_same_training


def accelerated(model):
    model = copy.deepcopy(model)
    assert not equifuse.accelerate(model).skipped
    return model


@pytest.fixture
def calculators():
    torch.set_default_dtype(torch.float32)
    stock, ours = sevennet.calculator(), sevennet.calculator()
    report = equifuse.accelerate(ours)
    assert not report.skipped
    assert sum(entry.kind == "IrrepsConvolution" for entry in report.fused) == 5
    return stock, ours


@needs("sevenn")
def test_sevennet_predicts_the_same(calculators):
    atoms = crystal()
    for calculator in calculators:
        calculator.calculate(atoms)
    expected, got = (calculator.results for calculator in calculators)
    assert np.abs(expected["forces"]).max() > 0.5
    assert got["energy"] == pytest.approx(expected["energy"], rel=1e-6)
    np.testing.assert_allclose(got["forces"], expected["forces"], rtol=0, atol=2e-5)
    np.testing.assert_allclose(got["stress"], expected["stress"], rtol=0, atol=1e-6)


@needs("sevenn")
def test_a_calculator_is_compared_on_atoms_and_keeps_its_results(calculators):
    from ase.build import bulk

    _, calculator = calculators
    atoms = bulk("Si")  # Its forces are only rounding noise.
    atoms.calc = calculator
    energy = atoms.get_potential_energy()
    report = equifuse.accelerate(calculator, atoms.repeat((2, 1, 1)))
    assert report.agreement.outputs >= 4
    assert report.agreement.difference < 1e-3
    assert calculator.results["energy"] == energy
    assert len(calculator.atoms) == 2
    equifuse.restore(calculator)
    assert not any(isinstance(module, equifuse.hosts.Adapter) for module in calculator.model.modules())


@needs("sevenn")
def test_molecular_dynamics_conserves_energy_as_well(calculators):
    from ase import units
    from ase.md.verlet import VelocityVerlet

    def energies(calculator):
        atoms = crystal(1)
        thermal = np.sqrt(atoms.get_masses() * 600 * units.kB)[:, None]
        atoms.set_momenta(thermal * np.random.default_rng(0).normal(size=(len(atoms), 3)))
        atoms.calc = calculator
        steps = VelocityVerlet(atoms, timestep=units.fs).irun(100)
        return np.array([(atoms.get_total_energy(), atoms.get_potential_energy()) for _ in steps]).T

    (expected, potential), (total, got) = map(energies, calculators)
    assert np.ptp(expected) < 0.02 * np.ptp(potential)
    assert np.ptp(total) < np.ptp(expected) + 2e-5  # In eV: a few float32 steps of the total energy.
    np.testing.assert_allclose(got, potential, rtol=0, atol=1e-4)


TINY = {"r_max": 3.2, "avg_num_neighbors": 12.0}
NEQUIP = TINY | {"num_features": [8, 4, 4], "num_layers": 3, "radial_mlp_width": 8, "type_embed_num_features": 4}
ALLEGRO = TINY | {"num_scalar_features": 8, "num_tensor_features": 4, "allegro_mlp_hidden_layers_width": 8}
MACE = TINY | {"numbers": [8, 12], "max_ell": 2, "hidden_irreps": "4x0e+4x1o"}
BY_SPECIES = {"avg_num_neighbors": {"Mg": 9.0, "O": 14.0}, "per_edge_type_cutoff": {"Mg": 2.5}}
RARE_NEQUIP = {"parity": True, "l_max": 1, "num_features": 4, "bessel_trainable": True, "radial_mlp_depth": 2}
RARE_ALLEGRO = {
    "l_max": 1,
    "num_layers": 3,
    "tp_path_channel_coupling": False,
    "weight_individual_irreps": False,
    "allegro_mlp_nonlinearity": "ssp",
    "readout_mlp_nonlinearity": None,
}

FIELDS = {
    "nequip": partial(fields.nequip, **NEQUIP),
    "nequip, rare options": partial(fields.nequip, **NEQUIP | BY_SPECIES | RARE_NEQUIP),
    "allegro": partial(fields.allegro, **ALLEGRO),
    "allegro, rare options": partial(fields.allegro, **ALLEGRO | BY_SPECIES | RARE_ALLEGRO),
    "sevenn, modal": partial(fields.sevennet, folder="SevenNet_MF_0", modal="R2SCAN"),
}


def each(*names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name.split(",")[0])) for name in names])


def assert_same_derivatives(field, ours, graph, tolerance):
    """Through second order, each tensor against its own size."""
    for step in (field.predict, partial(fields.training_step, field)):
        expected, got = step(field.model.train(), graph), step(ours.train(), graph)
        floor = 1e-4 * max(y.abs().max().item() for y in expected[1:])
        for x, y in zip(got, expected, strict=True):
            torch.testing.assert_close(x, y, rtol=0, atol=tolerance * max(y.abs().max().item(), floor))


@each(*FIELDS)
def test_force_fields_match_through_second_order(name):
    field = FIELDS[name](torch.float64)
    # Published weights come with tables that were rounded to float32.
    tolerance = 1e-5 if name.startswith("sevenn") else 1e-10
    assert_same_derivatives(field, accelerated(field.model), field.graph(crystal(1)), tolerance)


@each("nequip", "allegro")
def test_force_fields_match_in_float32_and_on_lone_atoms(name):
    field = FIELDS[name](torch.float32)
    report = equifuse.accelerate(ours := copy.deepcopy(field.model), field.graph(crystal(1)), tolerance=1e-4)
    assert {"InteractionBlock", "Allegro_Module"} & {entry.kind for entry in report.fused}
    assert report.agreement.gradients > 5
    lone = crystal(1)
    lone.set_cell(3 * lone.cell, scale_atoms=True)
    assert_close(field.predict(ours, field.graph(lone)), field.predict(field.model, field.graph(lone)), 1e-6)


@each("nequip", "allegro")
def test_force_fields_follow_the_same_loss_curve(name):
    field = FIELDS[name](torch.float64)
    graph = field.graph(crystal(1))
    target = 0.1 * field.predict(field.model, graph)[1].detach()

    def loss(model):
        return 1e4 * (field.predict(model, graph)[1] - target).square().mean()

    assert_same_training(field.model, accelerated(field.model), loss, 1e-8)


@each("nequip", "sevenn, modal")
def test_no_weight_or_message_of_an_edge_is_kept(name):
    field = FIELDS[name](torch.float64)
    graph, saved = field.graph(crystal(1)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        field.predict(accelerated(field.model).train(), graph)
    widths = [shape[1:].numel() for shape in saved if shape[:1] == graph["edge_index"].shape[1:]]
    assert max(widths) == (9 if name == "nequip" else 64)  # The harmonics, or a radial network's hidden layer.


@each("nequip", "allegro")
def test_a_packaged_model_is_fused_as_the_model_was(name, tmp_path):
    from nequip.scripts import _package_utils as modules

    field = FIELDS[name](torch.float64)
    with PackageExporter(tmp_path / "model.zip") as exporter:
        exporter.mock([f"{package}.**" for package in modules._MOCK_MODULES])
        exporter.extern([f"{package}.**" for package in modules._EXTERNAL_MODULES])
        exporter.intern([f"{package}.**" for package in modules._INTERNAL_MODULES])
        exporter.save_pickle("model", "model.pkl", field.model)
    packaged = PackageImporter(tmp_path / "model.zip").load_pickle("model", "model.pkl")
    assert type(packaged).__module__.startswith("<torch_package")
    assert equifuse.accelerate(packaged) == equifuse.accelerate(copy.deepcopy(field.model))
    assert_same_derivatives(field, packaged, field.graph(crystal(1)), 1e-10)


@needs("allegro")
def test_allegro_follows_a_checkpoint_with_other_tables():
    field = FIELDS["allegro"](torch.float64)
    ours, graph = accelerated(field.model), field.graph(crystal(1))
    before = field.predict(ours, graph)
    for model in (field.model, ours):
        model.model.func.allegro.tps[0].w3j[1].neg_()
    assert not torch.allclose(field.predict(field.model, graph)[1], before[1])
    assert_same_derivatives(field, ours, graph, 1e-10)


@needs("sevenn")
@pytest.mark.parametrize("cutoff", ["poly_cut", "XPLOR"])
def test_sevennets_other_options_and_edges_past_its_cutoff(cutoff):
    from sevenn import _const
    from sevenn.model_build import build_E3_equivariant_model
    from sevenn.util import chemical_species_preprocess

    torch.set_default_dtype(torch.float32)
    config = _const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | chemical_species_preprocess(["Mg", "O"])
    config |= {"cutoff": 4.0, "channel": 4, "lmax": 1, "num_convolution_layer": 2, "act_radial": "ssp"}
    config |= {"shift": 0.0, "scale": 1.0, "conv_denominator": 7.0, "train_denominator": True}
    config["cutoff_function"] = {"cutoff_function_name": cutoff} | ({"cutoff_on": 3.0} if cutoff == "XPLOR" else {})
    model, ours = (build_E3_equivariant_model(copy.deepcopy(config)) for _ in range(2))  # Its ssp cannot be copied.
    ours.load_state_dict(model.state_dict())
    for each_model in (model, ours):
        each_model.set_is_batch_data(False)
    field = fields.sevennet(torch.float32)._replace(model=model)  # Its graphs reach to 5 Å.
    report = equifuse.accelerate(ours)
    assert {"EdgeEmbedding", "IrrepsConvolution", "SelfConnectionIntro"} <= {entry.kind for entry in report.fused}
    assert_same_derivatives(field, ours, field.graph(crystal(1)), 2e-3)


@needs("mace")
def test_maces_lora_wraps_as_many_layers():
    stock, graph, predict = fields.mace(torch.float64, **MACE)
    from mace.modules.lora import inject_lora

    ours, graph = accelerated(stock), graph(crystal(1))
    for model in (stock, ours):
        torch.manual_seed(0)
        inject_lora(model, rank=2)
        for name, weight in model.named_parameters():
            weight.data += 0.1 * ("lora" in name)
    assert sum("lora" in key for key in stock.state_dict()) >= 10
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(predict(ours, graph), predict(stock, graph), 1e-10)


@needs("mace")
@pytest.mark.filterwarnings("ignore:TorchScript restored")
def test_an_accelerated_mace_compiles_to_torchscript():
    model, graph, predict = fields.mace(torch.float64, **MACE)
    from e3nn.util import jit

    equifuse.accelerate(model)
    graph = graph(crystal(1))
    expected = predict(model, graph)
    assert_close(predict(jit.compile(model), graph), expected, 1e-10)


@needs("nequip")
def test_nequips_optimiser_finds_its_slices():
    stock = FIELDS["nequip"](torch.float32).model
    slices = [
        [getattr(m, "weight_index_slices", None) for m in model.modules()] for model in (stock, accelerated(stock))
    ]
    assert any(slices[0])
    assert slices[0] == slices[1]


@needs("allegro")
def test_the_benchmark_renews_only_its_own_section(tmp_path):
    from benchmarks.hosts import force_fields

    (page := tmp_path / "page.md").write_text("# Title\n\n## Another host\n\nIts table.\n")
    cell = "speed --models allegro --modes forces --dtypes float32 --repeat 1 --rounds 1"
    force_fields.main([*cell.split(), "--threads", str(torch.get_num_threads()), "--page", str(page)])
    assert "Its table.\n\n## Before and after `accelerate`\n\n### Allegro: 8 atoms" in page.read_text(encoding="utf-8")


@needs("mace")
def test_a_committee_of_maces_is_accelerated_through_its_calculator():
    from mace.calculators import MACECalculator

    committee = [fields.mace(torch.float64, **MACE | {"correlation": order}).model for order in (1, 2)]
    report = equifuse.accelerate(MACECalculator(models=committee, device="cpu"), crystal(1), tolerance=1e-9)
    assert {"models.0.interactions.1", "models.1.products.0"} <= {entry.name for entry in report.fused}
    assert ("mace", "MACECalculator") in {(share.library, share.kind) for share in report.times}
