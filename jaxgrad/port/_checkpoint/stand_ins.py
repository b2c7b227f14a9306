"""Inert stand-ins for the foreign objects in a pickle, which can be written back as what they were.

A pickle builds an object by naming a class or a function, calling that with some arguments, and giving the
result a state. A stand-in takes the place of that class, and only keeps the three. `pathlib.Path("data")`
becomes a `StandIn` with the origin `("pathlib", "PosixPath")` and the arguments `("data",)`. The pickler at
the end of this file writes the same instructions again, so the user's own loader gets the real object back.
"""

import _compat_pickle
import collections
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import IO, Any, ClassVar, NamedTuple, cast


class StandIn:
    """What a file says about an object, in place of the object. None of that object's code is run.

    Attributes:
        origin: The module and the name of its class, or of the function that would build it.
        arguments: What that would be called with.
        state: Its attributes, if the file has any.
    """

    origin: ClassVar[tuple[str, str]] = ("", "")
    arguments: tuple[Any, ...] = ()
    state: Any = None
    _is_called = False

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *arguments: Any) -> None:
        self._is_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<stand-in for {'.'.join(self.origin)}>"


class _Container(NamedTuple):
    """A plain dict or list that was read in place of a subclass, since torch fills no other."""

    content: Any
    made_by: StandIn


class StandIns:
    """Those of one file."""

    def __init__(self) -> None:
        self.classes: dict[str, type[StandIn]] = {}
        self.containers: dict[int, _Container] = {}
        self._kinds: dict[tuple[str, str], type] = {}

    def survey(self, stream: IO[bytes], pickles: int) -> None:
        """Learn which names the pickles use, by reading them with every name standing for nothing."""
        kinds = self._kinds
        origins = set()

        class Nothing(StandIn):
            def __setitem__(self, key: Any, value: Any) -> None:
                kinds[self.origin] = collections.OrderedDict

            def __call__(self, *arguments: Any) -> StandIn:
                return self

            def append(self, item: Any) -> None:
                kinds[self.origin] = list

        class Survey(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> type:
                origins.add((module, name))
                return type(name, (Nothing,), {"origin": (module, name)})

            def persistent_load(self, storage: Any) -> None:
                return None

        for _ in range(pickles):
            Survey(stream, encoding="latin1").load()
        for module, name in origins:
            # torch asks under Python 3's names.
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            renamed = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
            self.classes[".".join(renamed)] = self._class_for(module, name)

    def _class_for(self, module: str, name: str) -> type[StandIn]:
        plain: type[StandIn] = type(name, (StandIn,), {"origin": (module, name)})
        if (kind := self._kinds.get((module, name))) is None:
            return plain

        def as_container(made_by: StandIn) -> Any:
            content = kind()
            self.containers[id(content)] = _Container(content, made_by)
            return content

        class Called(type):
            def __call__(cls, *arguments: Any) -> Any:
                return as_container(plain(*arguments))

        members = {
            "origin": (module, name),
            "__new__": lambda cls, *args: as_container(plain.__new__(plain, *args)),
        }
        return cast(type[StandIn], Called(name, (StandIn,), members))

    def found_in(
        self, node: Any, path: tuple[str, ...] = (), seen: set[int] | None = None
    ) -> Iterator[tuple[str, str]]:
        """The dotted key and the class of each outermost stand-in."""
        seen = set() if seen is None else seen
        stand_in = self.containers[id(node)].made_by if id(node) in self.containers else node
        if isinstance(stand_in, StandIn) or (isinstance(node, type) and issubclass(node, StandIn)):
            yield ".".join(path), ".".join(stand_in.origin)
        if id(node) in seen:
            return
        seen.add(id(node))
        if isinstance(node, list | tuple | set):
            node = dict(enumerate(node))
        elif type(node).__name__ == "Namespace":
            node = vars(node)
        if isinstance(node, Mapping):
            for key, child in node.items():
                yield from self.found_in(child, (*path, str(key)), seen)

    def pickle_module(self) -> types.ModuleType:
        """For `torch.save`: it writes each stand-in with the instructions that it was read from."""
        containers = self.containers

        # The pickler that is written in Python, since the one in C lets nobody choose the instructions.
        base: Any = pickle._Pickler

        class Pickler(base):
            def save(self: Any, obj: Any, save_persistent_id: bool = True) -> None:
                made_by = containers[id(obj)].made_by if id(obj) in containers else obj
                if isinstance(obj, type) and issubclass(obj, StandIn):
                    self.write(pickle.GLOBAL + "{}\n{}\n".format(*obj.origin).encode())
                elif not isinstance(made_by, StandIn) or id(obj) in self.memo:
                    super().save(obj, save_persistent_id)
                else:
                    self.save(type(made_by))
                    self.save(made_by.arguments)
                    self.write(pickle.REDUCE if made_by._is_called else pickle.NEWOBJ)
                    self.memoize(obj)
                    self._save_content(obj)

            def _save_content(self: Any, obj: Any) -> None:
                if isinstance(obj, list):
                    for item in obj:
                        self.save(item)
                        self.write(pickle.APPEND)
                if isinstance(obj, dict):
                    for key, value in obj.items():
                        self.save(key)
                        self.save(value)
                        self.write(pickle.SETITEM)
                attributes = getattr(obj, "__dict__", None) or None
                state = obj.state if isinstance(obj, StandIn) else attributes
                if state is not None:
                    self.save(state)
                    self.write(pickle.BUILD)

        module = types.ModuleType("pickle")
        vars(module)["Pickler"] = Pickler
        return module
