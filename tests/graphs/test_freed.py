"""A tensor whose storage is freed or too small, as FSDP leaves it. Where a check is missing, these end the process."""

import pytest
import torch

import cachekit
from cachekit.attention.exact import Weighting
from cachekit.hf.routing import attend
from cachekit.kernels import products, widening
from cachekit.memory import blocks
from cachekit.model.storage import require_storage
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging
from tests import zoo
from tests.helpers import Counting, tokens
from tests.memory.stored import Stored


@pytest.fixture(params=[0, 0.5], ids=["freed", "halved"])
def free(request):
    def free(tensor):
        tensor.untyped_storage().resize_(int(tensor.untyped_storage().nbytes() * request.param))

    return free


def refused():
    return pytest.raises(cachekit.CacheError, match="FSDP")


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("which", range(3))
def test_products(free, rows, which):
    given = torch.ones(rows, 64).half(), torch.ones(8, 64).half(), torch.ones(8).half()
    free(given[which])
    with refused():
        products.linear(*given)
    with refused():
        widening.widened(torch.nn.functional.linear, given[:2], {"bias": given[2]})


@pytest.mark.parametrize("which", ["query", "keys", "values", "mask", "bias", "sinks"])
def test_attention(free, which):
    own = {name: torch.ones(1, 2, 1, 16) for name in ("query", "keys", "values")}
    own |= {"mask": torch.ones(1, 1, 1, 10).bool(), "bias": torch.ones(1, 2, 1, 10), "sinks": torch.ones(2)}
    (stored := Stored()).add(*torch.ones(2, 1, 2, 9, 16))
    span = stored.write(own["keys"], own["values"]).add(1, own["keys"], own["values"], later=True)
    free(own[which])
    with refused():
        attend(own["query"], span, Weighting(1.0, own["mask"], own["bias"], sinks=own["sinks"]), False)


@pytest.mark.parametrize("transposed", [False, True])
def test_storing_and_packing(free, transposed):
    keys, values = torch.ones(1, 2, 64, 64), torch.ones(1, 2, 64, 64)
    values = values.mT if transposed else values
    free(values)
    with refused():
        Stored().add(keys, values)
    with refused():
        blocks.pack(keys, values, None, Paging(Heads.of(keys), Heads.of(values), None, Packing()))


def test_a_view_needs_only_what_it_reaches():
    whole = torch.ones(4, 8)
    fitting, too_long = [whole[:2], whole[:2, ::2].T, whole[1].expand(99, -1), whole[4:]], [whole[2], whole[:3, 0]]
    whole.untyped_storage().resize_(2 * 8 * 4)
    require_storage(*fitting, None, torch.ones(3, device="meta"), torch.eye(3).to_sparse())
    for view in too_long:
        with refused():
            require_storage(view)


@pytest.mark.parametrize("which", ["weight", "running_mean", "scaling", "listed"])
def test_each_tensor_of_a_model_is_checked(free, which):
    model = zoo.tiny_model("llama", num_hidden_layers=1)
    model.model.unused = norm = torch.nn.BatchNorm1d(8).eval()
    norm.scaling, norm.layers = torch.ones(8), [torch.ones(8)]  # names that the model's code could read
    state = cachekit.prefill(model, tokens(1, 9))
    free(norm.layers[0] if which == "listed" else getattr(norm, which))
    with refused():
        state.step([4])


@pytest.mark.parametrize("graph", ["replayed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_graph_does_not_run_on_a_freed_weight(request, graph):
    options = {"compile_config": Counting().config} if graph == "compiled" else {}
    if graph == "replayed":
        request.getfixturevalue("device")
    model = zoo.tiny_model("llama", num_hidden_layers=1)
    norm = model.model.norm
    state = cachekit.prefill(model, tokens(1, 9), **options)
    for token in tokens(3, 1):
        state.step(token)
    norm.weight.untyped_storage().resize_(0)
    with pytest.raises(cachekit.CacheError):
        state.step([4])
