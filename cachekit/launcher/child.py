"""Turns the patch on in one of the command's processes."""

import json
import logging
import os
from typing import Any

from cachekit.api.prefix import PrefixCache
from cachekit.integration.patch import patch
from cachekit.launcher.parent import VARIABLE, Launch


def patch_from_environment() -> None:
    launch, store = Launch(**json.loads(os.environ[VARIABLE])), None
    if launch.store_bytes is not None:
        store = PrefixCache(launch.store_bytes, directory=launch.store_dir, max_disk_bytes=launch.store_disk_bytes)
    packed: dict[str, Any] = {"cache_implementation": "quantized", "cache_config": {"nbits": launch.nbits}}
    compile: Any = launch.compile
    patch(prefix_cache=store, compile=compile, strict=launch.strict, **packed if launch.nbits else {})
    if launch.log:
        logger, handler = logging.getLogger("cachekit"), logging.StreamHandler()
        handler.setFormatter(logging.Formatter("cachekit[%(process)d]: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # or the command's own logging would repeat each line
