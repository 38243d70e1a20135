"""Finding a script's models, and naming their modules as if no wrapper were around them."""

import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from refshard.training.records.schema import Place
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import children_of
from refshard_sim.ranks.sites import is_hidden

_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_MOST_SPARE_MODELS = 16


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module that DDP, FSDP, `torch.compile` or the like has wrapped, if this is such a wrapper."""
    children = dict(module.named_children())
    name = next(iter(_WRAPPED & children.keys()), "module" if len(children) == 1 else None)
    return children.get(name)


def walk(module: nn.Module, name: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    inner, above = wrapped_by(module), (*above, id(module))
    for key, child in children_of(module):
        if child is not None and id(child) not in above:
            yield from walk(child, name if child is inner else join(name, key), above)


def _script_frames() -> list[FrameType]:
    """The script's frames, outermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if not is_hidden(frame.f_code.co_filename)][::-1]


def script_variables() -> Iterator[tuple[str, Any]]:
    return (pair for frame in _script_frames() for pair in list(frame.f_locals.items()))


def variable_name(value: object) -> str | None:
    """What the script calls an object, in the outermost frame that has it."""
    return next((name for name, found in script_variables() if found is value and name != "self"), None)


def script_frame() -> FrameType | None:
    """The innermost frame that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_hidden(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def caller() -> Place | None:
    """The innermost line of the script that is running."""
    frame = script_frame()
    return frame and Place(frame.f_code.co_filename, frame.f_lineno)


class Models:
    """The script's trees of modules: those that it has called or given to an optimizer, and the spare ones."""

    def __init__(self) -> None:
        self._living: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._spare_trees: list[list[nn.Module]] = []
        self._spare_ids: set[int] = set()
        self._has_new_modules = False
        self.modules: list[tuple[str, nn.Module]] = []
        """Every module with its name. One that is in a tree twice is listed under both names."""

    def install(self) -> None:
        """Note each module as it is made."""
        intercept(nn.Module, "__init__", self._note)
        intercept(nn.Module, "__setstate__", self._note)

    def _note(self, original: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._living[id(module)] = module
        self._has_new_modules = True

    def note_call(self, module: nn.Module) -> None:
        self._called[id(module)] = module

    def never_called(self) -> set[int]:
        """The ids of the modules in spare trees of which no part has run."""
        unused = (tree for tree in self._spare_trees if not any(id(module) in self._called for module in tree))
        return {id(module) for tree in unused for module in tree}

    def is_spare(self, module: nn.Module | None) -> bool:
        """Whether the module was found only among living objects, and not through a call or an optimizer."""
        return id(module) in self._spare_ids

    def name_of(self, module: nn.Module) -> str | None:
        return self._names.get(id(module))

    def forget(self) -> None:
        self._names, self.modules, self._spare_trees, self._spare_ids = {}, [], [], set()
        self._has_new_modules = True

    def find(self, called: nn.Module | None, optimized: Iterable[torch.Tensor]) -> bool:
        """Take in the trees around a module and around some tensors. Returns whether any was new."""
        roots = sorted(self._roots(), key=lambda root: -sum(1 for _ in root.modules()))
        new = []
        if called is not None and self.name_of(called) is None:
            new.append(next((root for root in roots if any(module is called for module in root.modules())), called))
        known = itertools.chain((module for _, module in self.modules), *(root.modules() for root in new))
        wanted = set(map(id, optimized)) - {
            id(parameter) for module in known for parameter in module.parameters(recurse=False)
        }
        for root in roots:
            if wanted and (found := wanted & set(map(id, root.parameters()))) and self.name_of(root) is None:
                new.append(root)
                wanted -= found
        is_alone = len(new) == 1 and not self.modules
        for root in new:
            self._add(root, "" if is_alone else self._title(root))
        return bool(new)

    def find_spares(self) -> bool:
        """Take in every other living model, such as a teacher or a moving average. Returns whether any was new."""
        has_new, self._has_new_modules = self._has_new_modules, False
        if not (has_new and self._unknown_models()):
            return False
        gc.collect()  # Whether a dropped model is still in memory is a matter of chance.
        new = self._unknown_models()[: _MOST_SPARE_MODELS - len(self._spare_trees)]
        for root in new:
            known = len(self.modules)
            self._add(root, self._title(root))
            self._spare_trees.append([module for _, module in self.modules[known:]])
            self._spare_ids.update(map(id, self._spare_trees[-1]))
        return bool(new)

    def _roots(self) -> list[nn.Module]:
        # A module whose constructor failed, or has yet to finish, may have no table of children.
        living = [module for module in list(self._living.values()) if hasattr(module, "_modules")]
        children = {id(child) for module in living for child in module.children()}
        return [module for module in living if id(module) not in children]

    def _unknown_models(self) -> list[nn.Module]:
        """Living trees with new parameters.

        One with only known ones, as the source of a scripted module, is no model.
        """
        roots = [root for root in self._roots() if self.name_of(root) is None and any(True for _ in root.parameters())]
        owners = self.modules if roots else []
        known = {id(tensor) for _, module in owners for tensor in module.parameters(recurse=False)}
        return [root for root in roots if not known.issuperset(map(id, root.parameters()))]

    def _title(self, root: nn.Module) -> str:
        title = variable_name(root) or type(wrapped_by(root) or root).__name__
        taken = set(self._names.values())
        return next(
            numbered
            for count in itertools.count(1)
            if (numbered := title + (f"_{count}" if count > 1 else "")) not in taken
        )

    def _add(self, root: nn.Module, title: str) -> None:
        known = set(self._names)
        for name, module in walk(root, title):
            if id(module) not in known:
                self._names.setdefault(id(module), name)
                self.modules.append((name, module))
