"""What adapters are written with.

An adapter is mixed into its host's class and adds no state, so converting a module only sets its ``__class__``.
"""

from __future__ import annotations

import copy
import copyreg
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.hosts.check import can_check, objection, random_inputs
from equifuse.hosts.classes import HOST, host_type, is_a, names_of, retype
from equifuse.hosts.compiled import compiled_forward
from equifuse.hosts.refusals import ChildError, naming_called_children, refusal_in
from equifuse.program.activations import SHIFTED_SOFTPLUS, Activation
from equifuse.tracing.activations import identify
from equifuse.tracing.guard import MEMO, Guard, memo_of
from equifuse.tracing.rules import RULES, Equation, hook_tables
from equifuse.tracing.state import current
from equifuse.tracing.tracer import assume, watch

_ADAPTERS: dict[str, type[Adapter]] = {}
_COVERED = ContextVar("covered", default=False)  # While tracing inside a module that was checked as a whole.

A = TypeVar("A", bound="type[Adapter]")


class Adapter(nn.Module):
    """Says which equation a class of another library computes. Register it with :func:`adapts`.

    Its methods run on the host's module: ``self`` has the host's attributes, and ``super().forward`` is the host's
    code. Write ``equation``, and a ``forward`` with the host's signature that calls ``run`` or ``attempt``.
    """

    ranks: tuple[int, ...] = (1,)  # The trailing rank of each input.
    broadcasts = False  # Whether the host broadcasts its inputs' leading axes as the runtime does.
    draws = False  # Whether it is a dropout.
    compiles_itself = False  # Whether the host has an option that puts `forward` under `torch.compile`.

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def equation(self) -> Equation:
        """What ``forward`` computes, and from which inputs. Raises ``ValueError`` for an unknown option."""
        raise NotImplementedError

    def assumptions(self) -> Sequence[Callable[[], bool]]:
        """Tests that what the equation now reads from the values of tensors is still so."""
        return ()

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        """Small arguments of ``forward``, on which it is compared with the host's. ``random(*shape)`` gives floats.

        By default they are a few rows for each input of the equation.
        """
        return random_inputs(self, random)

    @classmethod
    def host_keywords(cls) -> Callable[..., Any] | None:
        """If ``forward`` takes keywords that the host's does not: a pre-hook that turns them into the host's."""
        return None

    def __new__(cls, *_: Any, **__: Any) -> Any:
        """Pickles of release 0.1 name the adapter in the place of the converted class."""
        name = next((name for name, adapter in _ADAPTERS.items() if adapter is cls), None)
        return object.__new__(cls if name is None else converted(pkgutil.resolve_name(name)) or cls)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds the host's class, so it opens without equifuse."""
        state = {name: x for name, x in self.__getstate__().items() if name != MEMO}
        return copyreg._reconstructor, (host_type(self), object, None), state  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Adapter:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript puts the result into the user's model, so a copy would not keep that accelerated either."""
        warnings.warn("TorchScript restored this model. To keep one accelerated, script a deepcopy.", stacklevel=1)
        give_back(self)
        return self


def adapts(*names: str) -> Callable[[A], A]:
    """Register an adapter for the classes with these qualified names. Their subclasses are not affected.

    A name may leave out inner modules: ``e3nn.o3.Linear`` stands for ``e3nn.o3._linear.Linear``.
    """
    if not names or not all(isinstance(name, str) and "." in name for name in names):
        raise TypeError(f'adapts takes qualified names of classes, such as "e3nn.o3.Linear", but got {names}.')

    def register(adapter: A) -> A:
        _ADAPTERS.update(dict.fromkeys(names, adapter))
        return adapter

    return register


def converted(host: Any) -> type[Adapter] | None:
    """The class that modules of a host's class are given, if it has an adapter."""
    adapter: Any = next((_ADAPTERS[name] for name in names_of(host) if name in _ADAPTERS), None)
    return None if adapter is None else _mixed(adapter, host)


@cache
def _mixed(adapter: Any, host: Any) -> type[Adapter]:
    """A subclass of the adapter and of the host's class, named as the latter."""
    kind = type(host.__name__, (adapter, host), {"__module__": host.__module__, HOST: host})
    RULES[kind] = _as_child
    return kind


def give_back(module: nn.Module) -> None:
    """Undo the conversion of one module."""
    retype(module, host_type(module))
    if forward := compiled_forward(module):
        module.forward = forward
    vars(module).pop(MEMO, None)


def trusted_equation(module: Any) -> Equation:
    """A converted module's equation, once it is seen to do as its host's code. Raises if it does not."""
    for name, child in module.named_modules():
        if name and any(hook_tables(child)):
            raise ChildError(name, child)
    equation = _watching(module, naming_called_children(module, module.equation()))
    if not _COVERED.get() and can_check(module):
        memo = memo_of(module)
        if (reason := memo.recall("objection", module)) is None:
            reason = objection(module)
            memo.remember("objection", guard_of(module), reason)
        if reason:
            raise ValueError(reason)
    return equation


def guard_of(module: nn.Module) -> Guard:
    """A guard that holds until the module, or anything that its adapter has read, changes."""
    return Guard(module, tree(module), (), assumptions(module))


def _as_child(module: Any) -> Equation | None:
    """The equation that a parent may trace through, or ``None`` if it has to call the module."""
    try:
        return trusted_equation(module)
    except Exception as error:
        refusal_in(error, module)  # This raises a fault. The module's own entry in the report gives the reason.
        return None


def _watching(module: Any, equation: Equation) -> Equation:
    """The same equation, but one that has its caller traced again when the module changes."""

    def trace(*inputs: Any) -> Any:
        watch(*tree(module))
        with current().within(None):  # These read values, which a user's own equation may not.
            assume(*assumptions(module))
        token = _COVERED.set(True)
        try:
            return equation.trace(*inputs)
        finally:
            _COVERED.reset(token)

    return Equation(trace, equation.layouts)


def tree(module: nn.Module) -> Iterator[nn.Module]:
    """A module and its descendants, without the code that e3nn generates."""
    yield module
    for name, child in module.named_children():
        if name not in vars(module).get("__codegen__", ()) and not isinstance(child, torch.jit.ScriptModule):
            yield from tree(child)


def assumptions(module: nn.Module) -> list[Callable[[], bool]]:
    """Tests of all that a guard on :func:`tree` does not see: values of tensors, hooks on generated code, patches."""
    tests = [test for part in tree(module) if isinstance(part, Adapter) for test in _own_assumptions(part)]
    generated = [part.get_submodule(name) for part in tree(module) for name in vars(part).get("__codegen__", ())]
    hooks = [table for part in generated for table in hook_tables(part)]
    hosts: list[Any] = list({host_type(part) for part in tree(module)})
    hooked, code = any(hooks), [host.forward for host in hosts]
    tests.append(lambda: any(hooks) is hooked and code == [host.forward for host in hosts])
    if not can_check(module):  # Then it must be checked as soon as it can be.
        tests.append(lambda: not can_check(module))
    return tests


def _own_assumptions(module: Adapter) -> Sequence[Callable[[], bool]]:
    """An adapter's tests. One that refuses to read its module assumes nothing."""
    try:
        return module.assumptions()
    except Exception as error:
        refusal_in(error, module)  # This raises a fault.
        return ()


def plain(parent: Any, name: str, *kinds: str) -> Any:
    """A child whose ``forward`` an equation stands in for. It must be of a class named, and have no hook."""
    child = parent.get_submodule(name)
    if not is_a(child, *kinds) or _is_wrapped(child):
        raise ChildError(name, child)
    return child


def known(given: Any) -> Activation:
    """The program of one of PyTorch's own activations. Anything else may compute anything, so it raises."""
    options = given.keywords if isinstance(given, partial) else getattr(given, "__dict__", {})
    is_scripted = isinstance(given, torch.jit.ScriptFunction)
    name = given.name if is_scripted else getattr(given, "__name__", type(given).__name__)
    if options.get("inplace") or (isinstance(given, nn.Module) and _is_wrapped(given)):
        raise ValueError(f"its activation {name} is hooked or works in place")
    if name.replace("_", "").lower() == "shiftedsoftplus":  # Each host has its own. The check sees if it is another.
        return SHIFTED_SOFTPLUS
    if (activation := identify(given)) is None:
        raise ValueError(f"its activation {name} is unknown")
    return activation


def species_of(one_hot: Tensor) -> Tensor | None:
    """The column of each row's 1, or ``None`` unless the matrix is one-hot and no derivative for it is wanted."""
    if not (modes.is_plain([one_hot]) and one_hot.is_cpu and one_hot.ndim == 2 and one_hot.shape[1]):
        return None
    if one_hot.requires_grad:
        return None
    largest, species = one_hot.max(dim=1)
    return species if (largest == 1).all() and one_hot.count_nonzero() == len(one_hot) else None


def _is_wrapped(module: nn.Module) -> bool:
    """Whether a call of the module runs more than its class's ``forward``."""
    return "forward" in vars(module) or any(hook_tables(module))
