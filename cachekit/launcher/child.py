"""Turns the patch on in one of the command's processes."""

import json
import logging
import os

from cachekit.api.prefix import PrefixCache
from cachekit.launcher.parent import VARIABLE
from cachekit.patching.patch import patch


def patch_from_environment() -> None:
    launch = json.loads(os.environ[VARIABLE])
    patch(prefix_cache=launch["store"] and PrefixCache(**launch["store"]), **launch["options"])
    if launch["log"]:
        logger, handler = logging.getLogger("cachekit"), logging.StreamHandler()
        handler.setFormatter(logging.Formatter("cachekit[%(process)d]: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # or the command's own logging would repeat each line
