"""`cachekit run`: the patch in every Python process of a command."""
