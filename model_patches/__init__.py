"""Module patches for model libraries, a file each. Importing them imports none of the libraries."""

import pkgutil
from importlib import import_module

for _library in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_library.name}")
