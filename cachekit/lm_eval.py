"""A model class for lm-eval. Importing this registers it as "cachekit"; running it starts lm-eval's command line."""

from typing import Any

import numpy as np
import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from cachekit.api.prefix import PrefixCache
from cachekit.api.score import score
from cachekit.batching.batcher import Batcher
from cachekit.errors import CacheError
from cachekit.plan.options import memory_of, merge_options

_AT_A_TIME = 512  # requests between two steps of the progress bar


@register_model("cachekit")
class CachekitLM(HFLM):
    """lm-eval's `hf` model, with its arguments. `cache_bits` quantizes the cache, and `store_dir` keeps prefixes."""

    def __init__(self, *args: Any, cache_bits: int | None = None, store_dir: str | None = None, **kwargs: Any) -> None:
        packed = {"cache_implementation": "quantized", "cache_config": {"nbits": cache_bits}}
        self.memory: dict[str, Any] = packed if cache_bits else {}
        memory_of(merge_options(None, None, self.memory))  # refuses a bad width before the model loads
        self.store = None if store_dir is None else PrefixCache(0, directory=store_dir)
        # lm-eval passes 1 unless it is told otherwise.
        rows = str(kwargs.pop("batch_size", 1))
        self.max_rows = int(rows) if rows.isdecimal() and int(rows) > 1 else None
        self._has_max_length = False  # whether the requests at hand set their own
        super().__init__(*args, batch_size=_AT_A_TIME, **kwargs)
        if self.softmax_dtype not in (None, torch.float32):
            raise CacheError("cachekit takes the softmax in float32. Drop softmax_dtype.")

    def _autocast(self) -> torch.autocast:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        pairs, found = [self._fitted(context, continuation) for _, context, continuation in requests], {}
        order = sorted(range(len(pairs)), key=pairs.__getitem__)  # so that those that begin alike go together
        with self._autocast(), tqdm(total=len(order), disable=disable_tqdm or self.rank != 0, desc="Scoring") as bar:
            for places in (order[start : start + _AT_A_TIME] for start in range(0, len(order), _AT_A_TIME)):
                scores = score(self.model, [pairs[place] for place in places], prefix_cache=self.store, **self.memory)
                for place, own in zip(places, scores, strict=True):
                    found[place] = float(own.logprobs.sum()), own.greedy
                    if (texts := requests[place][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", texts, found[place])
                bar.update(len(places))
        return [found[place] for place in range(len(pairs))]

    def _fitted(self, context: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        """Cut on the left, as `hf` cuts it. A continuation's last token is never fed."""
        if len(continuation) > self.max_length:
            raise CacheError(f"A continuation has {len(continuation)} tokens, which is over max_length. Raise that.")
        room = self.max_length + 1 - len(continuation) if self.backend == "causal" else self.max_length
        return context[-room:], continuation

    # `hf`'s replies depend on what shares their batch. Ours are those that it gives one request at a time.

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        replies: dict[int, str] = {}
        for has_max_length in (False, True):
            if own := {at: one for at, one in enumerate(requests) if ("max_length" in one.args[1]) == has_max_length}:
                self._has_max_length = has_max_length
                replies |= zip(own, super().generate_until(list(own.values()), disable_tqdm), strict=True)
        return [replies[at] for at in range(len(requests))]

    def tok_batch_encode(
        self, strings: list[str], padding_side: str = "left", **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`hf` lets a batch's first text decide whether all get a start token."""
        encode = super().tok_batch_encode
        rows, masks = zip(*(encode([text], **options) for text in strings), strict=True)
        return (
            pad_sequence([row[0] for row in rows], True, self.tokenizer.pad_token_id, padding_side),
            pad_sequence([mask[0] for mask in masks], True, 0, padding_side),
        )

    def _model_generate(
        self, context: torch.Tensor, max_length: int, stop: list[str], attention_mask: torch.Tensor, **options: Any
    ) -> np.ndarray:
        """Returns a list of ids for each row, so that no reply is padded."""
        if not options.get("do_sample"):
            options.pop("temperature", None)  # lm-eval sets it to 0
        with self._autocast():
            options |= {"max_rows": self.max_rows, "prefix_cache": self.store, **self.memory}
            batcher, requests = Batcher(self.model, tokenizer=self.tokenizer, **options), []
            for row, real in zip(context, attention_mask, strict=True):
                ids = row[real.bool()]
                request = batcher.add(
                    ids,
                    # Unless the request set it, lm-eval has counted the batch's padding in it.
                    max_length=max_length - (0 if self._has_max_length else len(row) - len(ids)),
                    max_new_tokens=self.model.generation_config.max_new_tokens,  # which outranks it in `hf` too
                    stopping_criteria=stop_sequences_criteria(self.tokenizer, stop, len(ids), 1),
                )
                start = row if self.backend == "causal" else request.job.sampler.history
                requests.append((start.tolist(), request))
            return np.array([[*start, *request] for start, request in requests], dtype=object)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
