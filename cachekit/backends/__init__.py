"""A backend chooses each line's scale and zero. All share the layout, the rounding and the kernel."""

from cachekit.backends.base import Backend
from cachekit.backends.fp8 import Fp8
from cachekit.backends.hqq import Hqq
from cachekit.backends.native import Native
from cachekit.backends.quanto import Quanto

BACKENDS: dict[str, type[Backend]] = {"native": Native, "quanto": Quanto, "hqq": Hqq, "fp8": Fp8}
