import pytest
import torch

from references import timing

X = torch.linspace(1, 2, 12).view(3, 4)


@pytest.mark.parametrize(
    "wrong",
    [
        (X * 1.01, X),
        (X, X.flip(0)),
        (X, X.where(X > 1, torch.nan)),
        (X, X[:1]),
        (X, X.double()),
        (X,),
    ],
    ids=["scaled", "second result", "nan", "shape", "dtype", "missing"],
)
def test_a_peer_with_other_results_is_refused_before_any_timing(wrong):
    calls = []
    entrants = {"ours": lambda: (X, X), "good": lambda: [X, X], "bad": lambda: calls.append(1) or wrong}
    with pytest.raises(timing.MismatchError, match="bad"):
        timing.race(entrants)
    assert calls == [1]


@pytest.mark.parametrize("result", [None, X * torch.inf])
def test_results_that_prove_nothing_are_refused(result):
    with pytest.raises(timing.MismatchError):
        timing.compare({"ours": lambda: result, "peer": lambda: result})


def test_entrants_take_turns_and_a_slow_spell_is_ignored(monkeypatch):
    clock, turns = [0.0], []

    def entrant(name, cost):
        def run():
            turns.append(name)
            clock[0] += cost * (50 if len(turns) in (11, 12, 13) else 1)
            return X * (1 + 1e-6 * cost)

        return run

    monkeypatch.setattr(timing, "_now", lambda: clock[0])
    timings = timing.race({"a": entrant("a", 1), "b": entrant("b", 3)}, seconds=0, rounds=6)
    assert "".join(turns[-12:]) == "abba" * 3
    assert max(timings["b"].samples) == 150
    assert {name: t.seconds for name, t in timings.items()} == {"a": 1, "b": 3}


def test_only_a_slow_peer_far_behind_the_best_one_sits_out(monkeypatch):
    clock, costs = [0.0], {"ours": 9, "best": 2, "close": 3, "behind": 4}

    def entrant(cost):
        return lambda: clock.append(clock[-1] + cost)

    monkeypatch.setattr(timing, "_now", lambda: clock[-1])
    timings = timing.interleave({name: entrant(cost) for name, cost in costs.items()}, seconds=0)
    assert [len(each.samples) for each in timings.values()] == [5, 5, 5, 1]
    assert {name: each.seconds for name, each in timings.items()} == costs
