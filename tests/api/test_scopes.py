"""Scopes in generators, which share their thread with whoever runs next."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

import pytest

import cachekit
from tests.helpers import served, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error")
SECRET = tokens(1, 40)


@pytest.fixture
def store():
    return cachekit.PrefixCache(1e8)


def by_prefill(store):
    store.prefill(tiny("llama"), SECRET)


def by_generate(store):
    with served(prefix_cache=store):
        tiny("llama").generate(SECRET, max_new_tokens=1)


def by_request(store):
    list(cachekit.Batcher(tiny("llama"), prefix_cache=store).add(SECRET, max_new_tokens=1))


def by_score(store):
    cachekit.score(tiny("llama"), [(SECRET[0], [4])], prefix_cache=store)


def hits(store, door=by_prefill):
    before = store.hits
    door(store)
    return store.hits > before


def chat(store, name, turn):
    with store.scope(name):
        yield
        while True:
            yield turn()


@pytest.mark.parametrize("door", [by_prefill, by_generate, by_request, by_score])
def test_generators_that_take_turns_each_stay_in_their_own(store, door):
    one, two = (chat(store, name, lambda: hits(store, door)) for name in ("one", "two"))
    assert [next(own) for own in (one, two) * 3] == [None, None, False, False, True, True]
    one.close(), two.close()
    assert not hits(store, door)


def test_a_generator_keeps_its_scope_when_each_turn_runs_in_another_thread_and_context(store):
    one = chat(store, "one", lambda: hits(store))
    with ThreadPoolExecutor(1) as pool:
        assert [pool.submit(copy_context().run, next, one).result() for _ in range(3)] == [None, False, True]
    one.close()
    assert not hits(store)


def test_asynchronous_generators_in_one_task(store):
    async def stream(name):
        with store.scope(name):
            for _ in range(3):
                yield await asyncio.sleep(0, _ and hits(store))

    async def take_turns():
        streams = [stream("one"), stream("two")]
        return [await anext(own) for own in streams * 3]

    assert asyncio.run(take_turns()) == [0, 0, False, False, True, True]


@pytest.mark.parametrize("door", [by_prefill, by_generate, by_request, by_score])
def test_a_call_beside_a_generator_that_waits_in_its_scope_shares_with_nobody(store, door):
    door(store)
    one = chat(store, "one", lambda: hits(store))
    next(one), next(one)
    before = store.nbytes
    with pytest.warns(UserWarning, match="scope is unclear"):
        assert not hits(store, door) and store.nbytes == before
    with store.scope("one"):
        assert hits(store, door)


def test_a_thread_that_a_generator_starts_is_in_its_scope_unless_that_is_unclear(store):
    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(copy_context().run, hits, store).result()

    one, two = (chat(store, name, in_a_thread) for name in ("one", "two"))
    assert [next(one) for _ in range(3)] == [None, False, True]
    next(two)
    with pytest.warns(UserWarning, match="scope is unclear"):
        assert not next(two) and not next(one)


def test_a_context_manager_of_ones_own_is_no_generator(store):
    @contextmanager
    def tenant(name):
        with store.scope(name):
            yield

    with tenant("one"):
        assert not hits(store)
    with ExitStack() as stack:
        stack.enter_context(tenant("one"))
        assert hits(store)
        with tenant("two"):
            assert not hits(store)
    assert not hits(store)


def test_tasks_keep_their_scopes_where_a_generator_runs_the_loop(store):
    async def tenant(name, turns):
        with store.scope(name):
            for _ in range(turns):
                await asyncio.sleep(0)
            by_prefill(store)
            for _ in range(5):
                await asyncio.sleep(0)

    async def both():
        await asyncio.gather(tenant("alice", 1), tenant("bob", 2))

    for wanted in (False, True):
        next(asyncio.run(both()) for _ in [0])
        assert bool(store.tokens_reused) is wanted
