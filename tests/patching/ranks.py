"""One rank of a tensor-parallel model. `test_loading.py` starts two."""

import os
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import cachekit
from tests.helpers import MEMORY, assert_right, assert_twins_agree, left_padded, served, tokens

if __name__ == "__main__":
    saved, folder = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_grad_enabled(False)
    whole = AutoModelForCausalLM.from_pretrained(saved)
    model = AutoModelForCausalLM.from_pretrained(saved, distributed_config=DistributedConfig(tp_size=2))
    rank, ids, mask = torch.distributed.get_rank(), tokens(2, 30), left_padded(30, 0, 4)

    def run(options):
        state = cachekit.prefill(model, ids, mask, **options)
        assert state.cache.layers[1].keys.shape == (2, 1, 30, 16)  # one of the two heads
        state.save(f"{folder}/{rank}")
        torch.distributed.barrier()
        with pytest.raises(cachekit.CacheError, match=f"saved by rank {1 - rank} of 2"):
            cachekit.load(f"{folder}/{1 - rank}", model)
        list(cachekit.decode(state := cachekit.load(f"{folder}/{rank}", model), max_new_tokens=10))
        return state

    assert_right(whole, run(MEMORY["static"]))
    assert_twins_agree(lambda options: run(options).logits, MEMORY["packed"], {})
    arguments = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 8, "num_beams": 2}
    expected = whole.generate(**arguments)
    with served():
        assert torch.equal(model.generate(**arguments), expected)
    torch.distributed.destroy_process_group()
    print("passed")
