"""The module paths that pickles hold. A pickle names each class by its `__module__`.

Public classes have their package as that, so they can move freely. Earlier releases had the private module.
"""

import importlib
import sys
import types

_MOVED = {
    "jaxgrad.parity": {
        "_format": ["_io.archive"],
        "_recording": ["_io.recording"],
        "_report": ["_judge.report", "_judge.finding"],
        "_watched": ["_loop.run"],
    },
    "jaxgrad.port": {
        "_checkpoint": ["_checkpoint.reading"],
        "_files": ["_checkpoint.files"],
        "_forms": ["_checkpoint.forms"],
        "_mapping": ["_match.matcher"],
        "_match": ["_match.matcher"],
        "_resume": ["_optimizer.options"],
        "_shards": ["_checkpoint.shards"],
        "_stand_ins": ["_checkpoint.stand_ins"],
        "_states": ["_optimizer.states"],
    },
}


def publish_classes(package: str) -> None:
    """Give each class that `package` exports the package itself as its module."""
    module = sys.modules[package]
    for name in module.__all__:
        if isinstance(member := getattr(module, name), type) and "._" in member.__module__:
            member.__module__ = package


def keep_old_paths(package: str) -> None:
    """Put the classes of each moved module of `package` under its old name too."""
    for old, new_modules in _MOVED[package].items():
        name = f"{package}.{old}"
        # Where a subpackage has the old name today, that gets them.
        module = sys.modules.setdefault(name, types.ModuleType(name))
        for new in new_modules:
            for key, value in vars(importlib.import_module(f"{package}.{new}")).items():
                if isinstance(value, type):
                    setattr(module, key, value)
