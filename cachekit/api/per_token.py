"""The caller's word for a model's hooks and other foreign code."""

from typing import Any

from cachekit.engine.probe import check_per_token
from cachekit.model.profile import Profile


class PerToken:
    """What `cachekit.per_token` returns. Leaving its `with` block takes the word back."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._word, self._holder = profile, profile.watch.word, object()
        self.__enter__()

    def __enter__(self) -> "PerToken":
        word = self._word
        if self._holder not in word.holders:
            # The same hooks may act otherwise than at an earlier test, as at another strength.
            structure = self._profile.watch.read().structure
            word.tested -= {structure} if word.holders else set(word.tested)
            word.holders.add(self._holder)
            try:
                check_per_token(self._profile)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._word.holders.discard(self._holder)


def per_token(model: Any) -> PerToken:
    """Give your word that all foreign code in `model` treats each token by itself, and alike in every forward.

    >>> with layer.register_forward_hook(steer), cachekit.per_token(model):
    ...     model.generate(**inputs)

    Hooks, replaced forwards and code from the hub then get chunks, shared prefixes and batching. It acts at once, until
    the end of the `with` block if there is one. Reuse from one call to the next still needs `PrefixCache.scope`.

    The code is tested now, and code that comes later before its first call: five forwards of a few tokens, which hooks
    see too. If rows differ when they are fed apart or in pieces, this raises `CacheError`.
    """
    return PerToken(Profile.for_state(model))
