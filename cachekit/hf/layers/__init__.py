"""One file for each kind of layer. A class that names its `kinds` serves them, so a new file needs no entry here."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
