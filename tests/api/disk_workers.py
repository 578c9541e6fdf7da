"""Two workers share a full folder, and are killed at random: python -m tests.api.disk_workers DIR KILLS"""

import atexit
import multiprocessing
import random
import sys
import time

import torch

import cachekit
from tests import zoo
from tests.helpers import assert_right, tokens


def work(folder, model, seed, began):
    rng, cap = random.Random(seed), 12 * cachekit.plan_cache(model, length=128).nbytes
    store = cachekit.PrefixCache(0, directory=folder, max_disk_bytes=cap)
    while True:
        stem = tokens(1, 140, rng.randrange(3))[:, : rng.choice([70, 140])]
        hits, state = store.hits, store.prefill(model, torch.cat([stem, tokens(1, 3, rng.randrange(3))], 1))
        state.step([4])
        assert_right(model, state)
        print("hit" if store.hits > hits else "miss", flush=True)
        began.release()


def main(folder, kills):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model, rng, context = zoo.tiny_model("falcon_h1"), random.Random(0), multiprocessing.get_context("fork")
    cachekit.prefill(model, tokens(1, 4)).step([4])  # so that no worker spends its life on imports

    def started(seed):
        began = context.Semaphore(0)
        (process := context.Process(target=work, args=(folder, model, seed, began))).start()
        return process, began

    workers = [started(0), started(1)]
    for seed in range(2, kills + 2):
        process, began = workers.pop(rng.randrange(2) if seed < kills else 0)
        began.acquire(timeout=120)
        time.sleep(rng.random() / 2)
        process.kill(), process.join()
        if process.exitcode != -9:
            [other.kill() for other, _ in workers]
            sys.exit("A worker failed.")
        workers += [started(seed)] if seed < kills else []
    cachekit.PrefixCache(0, directory=folder).prefill(model, tokens(1, 99, 99))
    atexit.register(cachekit.PrefixCache(0, directory=folder).prefill, model, tokens(1, 99, 98))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
