"""A backend chooses each line's scale and zero. All share the layout, the rounding and the kernel."""

from cachekit.storage.backends.base import Backend
from cachekit.storage.backends.fp8 import Fp8
from cachekit.storage.backends.hqq import Hqq
from cachekit.storage.backends.native import Native
from cachekit.storage.backends.quanto import Quanto

BACKENDS: dict[str, type[Backend]] = {"native": Native, "quanto": Quanto, "hqq": Hqq, "fp8": Fp8}
