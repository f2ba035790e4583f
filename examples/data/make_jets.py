"""Write jets.npz: boosted top-quark jets and QCD jets from proton collisions at 14 TeV, with no detector simulation.

Needs Pythia 8 (`pip install --only-binary=:all: pythia8mc`), which the examples themselves do not.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pythia8mc as pythia8

JETS_PER_CLASS = 6000
CONSTITUENTS = 32
CONSTITUENT_PT_MIN = 5.0  # GeV
RADIUS = 0.8
PT_MIN, PT_MAX = 550.0, 650.0  # GeV
ETA_MAX = 2.0
SEED = 1

COMMON = [
    "Beams:eCM = 14000",
    "PartonLevel:MPI = off",
    "PhaseSpace:pTHatMin = 500",  # wider than the jets' window, since radiation moves a jet's pT both ways
    "PhaseSpace:pTHatMax = 700",
    "Random:setSeed = on",
    "Print:quiet = on",
]
QCD = ["HardQCD:all = on"]
TOP = ["Top:gg2ttbar = on", "Top:qqbar2ttbar = on", "24:onMode = off", "24:onIfAny = 1 2 3 4 5"]  # W to quarks only


def holds_a_top(axis: pythia8.Vec4, event: pythia8.Event) -> bool:
    """Whether all three quarks of one top decay lie within the jet's radius."""
    for index in (5, 6):  # the outgoing partons of the hard process
        top = event[event[index].iBotCopyId()]
        w, bottom = event[top.daughter1()], event[top.daughter2()]
        w = event[w.iBotCopyId()]
        quarks = bottom, event[w.daughter1()], event[w.daughter2()]
        if all(pythia8.RRapPhi(axis, quark.p()) < RADIUS for quark in quarks):
            return True
    return False


def jets(is_top: bool) -> Iterator[np.ndarray]:
    """Yield at most one jet per event, as the (px, py, pz) of its hardest constituents, padded with zeros."""
    pythia = pythia8.Pythia("", False)
    for setting in [*COMMON, *(TOP if is_top else QCD), f"Random:seed = {SEED + is_top}"]:
        pythia.readString(setting)
    if not pythia.init():
        raise RuntimeError("Pythia did not initialise.")
    anti_kt = pythia8.SlowJet(-1, RADIUS, PT_MIN, 5.0)  # clusters the visible particles with |eta| < 5

    while True:
        if not pythia.next():
            continue
        event = pythia.event
        anti_kt.analyze(event)
        for jet in range(anti_kt.sizeJet()):
            axis = anti_kt.p(jet)
            if axis.pT() > PT_MAX or abs(axis.eta()) > ETA_MAX or (is_top and not holds_a_top(axis, event)):
                continue
            particles = sorted((event[i] for i in anti_kt.constituents(jet)), key=lambda p: -p.pT())[:CONSTITUENTS]
            momenta = np.zeros((CONSTITUENTS, 3))
            momenta[: len(particles)] = [(p.px(), p.py(), p.pz()) for p in particles]
            yield momenta
            break


def main() -> None:
    momenta = np.stack([jet for is_top in (False, True) for jet in islice(jets(is_top), JETS_PER_CLASS)])
    is_top = np.repeat([False, True], JETS_PER_CLASS)
    order = np.random.default_rng(SEED).permutation(len(momenta))
    momenta = momenta[order].astype(np.float16)
    momenta[np.linalg.norm(momenta[..., :2].astype(float), axis=-1) <= CONSTITUENT_PT_MIN] = 0
    np.savez_compressed(Path(__file__).with_name("jets.npz"), momenta=momenta, is_top=is_top[order])


if __name__ == "__main__":
    main()
