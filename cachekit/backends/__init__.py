"""A backend chooses each line's scale and zero. All share the layout, the rounding and the kernel."""

from cachekit.backends.base import Backend
from cachekit.backends.external import Hqq, Quanto
from cachekit.backends.native import Fp8, Native

BACKENDS: dict[str, type[Backend]] = {"native": Native, "quanto": Quanto, "hqq": Hqq, "fp8": Fp8}
