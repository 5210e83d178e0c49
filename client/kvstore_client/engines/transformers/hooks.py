"""Finds code that was added to a model's forward pass.

Such code can change the cache in any way, and by state that no key could cover. Torch has no public
way to list hooks, so this reads its tables.
"""

import sys
from collections.abc import Iterator
from functools import partial
from inspect import isfunction, unwrap
from typing import Any

from torch.nn.modules import module as torch_module

# Transformers and PEFT add these by themselves. They leave every value as it is.
_PASSIVE_HOOKS = ("make_inputs_require_grad", "make_inputs_require_grads", "output_capturing_hook")
# Of accelerate's hooks, these only move tensors between devices.
_PLACEMENT_HOOKS = ("AlignDevicesHook", "CpuOffload")
_FRAMEWORKS = frozenset({"peft", "torch", "transformers", *sys.stdlib_module_names})
# Transformers' own models call into these, where they are installed.
_KERNELS = frozenset({"causal_conv1d", "einops", "fla", "flash_attn", "mamba_ssm"})


def added_code(model: Any) -> str | None:
    """Names the first hook or patch that may change what the model computes."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "torch has a global forward hook"
    kinds = set()
    for name, module in model.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(map(_is_passive, hooks)):
            return f"{name or 'the model'} has a forward hook"
        if "forward" in vars(module) and not _is_own_forward(module, module.forward):
            return f"{name or 'the model'} has a replaced forward"
        kinds.add(type(module))
    return next(filter(None, map(_patch_of, kinds)), None)


def _is_passive(hook: Any) -> bool:
    return _package(hook) in _FRAMEWORKS and hook.__name__ in _PASSIVE_HOOKS


def _is_own_forward(module: Any, forward: Any) -> bool:
    """Whether this runs only the class's `forward`, or one that Transformers has put in."""
    if isinstance(forward, partial) and _package(forward.func) == "accelerate":
        return _only_places(module._hf_hook) and _is_own_forward(module, module._old_forward)
    own, layers = unwrap(type(module).forward), list(_layers(forward))
    if any(getattr(layer, "__self__", module) is not module for layer in layers):
        return False
    return _is_from(_home(own), forward) and (
        _function(layers[-1]) is own or _home(forward).startswith("transformers.integrations.")
    )


def _only_places(hook: Any) -> bool:
    kind = type(hook)
    if kind.__module__ != "accelerate.hooks":
        return False
    if kind.__name__ == "SequentialHook":
        return all(map(_only_places, hook.hooks))
    return kind.__name__ in _PLACEMENT_HOOKS


def _patch_of(kind: type[Any]) -> str | None:
    """A class's replaced `forward`, or a replaced function that it calls by name."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    if not _is_from(owner.__module__, kind.forward):
        return f"{owner.__name__} has a replaced forward"
    if _package(forward := unwrap(kind.forward)) == "transformers":
        for name in forward.__code__.co_names:
            called = forward.__globals__.get(name)
            is_code = isfunction(called) or isinstance(called, partial)
            if is_code and not _is_from(owner.__module__, called):
                return f"{owner.__name__} calls a replaced {name}"
    return None


def _is_from(home: str, function: Any) -> bool:
    """Whether a function and all that it wraps come from that module or from the frameworks."""
    return all(
        _home(layer) == home or _package(layer) in _FRAMEWORKS or _package(layer) in _KERNELS
        for layer in _layers(function)
    )


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _package(function: Any) -> str:
    return _home(function).partition(".")[0]


def _home(function: Any) -> str:
    """The module in which it was written. `functools.wraps` overwrites `__module__`."""
    return str(getattr(_function(function), "__globals__", {}).get("__name__", ""))


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)
