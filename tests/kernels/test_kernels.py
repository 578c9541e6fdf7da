import copy

import pytest
import torch
import torch.nn.functional as F

import cachekit
from cachekit.engine.runner import LEAST_PRODUCT
from cachekit.graphs.compiled import speed_up_products
from cachekit.kernels import compiler, products, widening
from cachekit.kernels.interface import LinearVariant
from tests import zoo
from tests.helpers import assert_right, close, options_for, tiny, tokens
from tests.shallow import shallow


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("CACHEKIT_CACHE", str(tmp_path))
    compiler.kernel_for.cache_clear()
    yield tmp_path
    compiler.kernel_for.cache_clear()
    compiler.processor.cache_clear()


@pytest.mark.usefixtures("registers")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "bias"), [(1, 64, 131, True), (3, 32, 1, False), (13, 96, 70, True)]
)
def test_the_linear_kernel_matches_float64(dtype, rows, inputs, outputs, bias, monkeypatch):
    given = [torch.randn(size).to(dtype) for size in ((rows, 1, inputs), (outputs, inputs), (outputs,))][: 2 + bias]
    expected = F.linear(*(tensor.double() for tensor in given)).to(dtype)
    monkeypatch.setattr(F, "linear", None)
    torch.testing.assert_close(products.linear(*given), expected)


LOOSE = {"atol": 1e-4, "rtol": 0}  # one chain of float32 sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernel_for_many_rows_matches_float64(dtype, registers, monkeypatch):
    """Rows and outputs end within a vector, a tile and a task, and each thread converts weights in its own memory."""
    bias, cases = dtype is not torch.bfloat16, []
    for rows, inputs, outputs in [(17, 32, 1), (32, 64, 48), (41, 96, 53), (128, 32, 1000)]:
        given = [torch.randn(size).to(dtype) for size in ((rows, inputs), (outputs, inputs), (outputs,))][: 2 + bias]
        cases.append((given, F.linear(*(tensor.double() for tensor in given)).to(dtype)))
    monkeypatch.setattr(F, "linear", None)
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        for given, expected in cases:
            torch.testing.assert_close(products.linear(*given), expected, **{} if dtype.itemsize < 4 else LOOSE)


def test_a_long_product_goes_in_pieces_where_torch_is_slow(monkeypatch):
    """The last piece has one row."""
    given = [torch.randn(size) for size in ((1, 257, 64), (1030, 64), (1030,))]
    monkeypatch.setattr(products, "_outruns_blas", lambda dtype: False)
    assert products.linear_by_kernel(*given) is None
    monkeypatch.setattr(products, "_outruns_blas", lambda dtype: True)
    expected = F.linear(*(tensor.double() for tensor in given)).float()
    torch.testing.assert_close(products.linear_by_kernel(*given), expected, **LOOSE)


def test_what_the_linear_kernel_does_not_serve_goes_to_torch():
    for x, weight in [(torch.randn(1, 22), torch.randn(5, 22)), (torch.randn(1, 16), torch.randn(16, 5).T)]:
        assert torch.equal(products.linear(x, weight), F.linear(x, weight))
    with pytest.raises(RuntimeError):
        products.linear(torch.randn(1, 32), torch.randn(5, 16))


@pytest.mark.parametrize(("outputs", "bias", "sums"), [(6, True, 2), (7, False, 1)])
def test_one_row_in_a_graph_becomes_sums_over_halves(outputs, bias, sums, monkeypatch):
    monkeypatch.setattr(products, "processor", lambda: "skylake-avx512")
    given, graphs = [torch.randn(size) for size in ((1, 1, 20), (outputs, 20), (outputs,))][: 2 + bias], []

    def rewritten(module, inputs):
        graphs.append(module.graph)
        return speed_up_products(module)

    close(torch.compile(lambda *args: F.linear(*args), backend=rewritten, dynamic=False)(*given), F.linear(*given))
    assert [node.target for node in graphs[0].nodes].count(torch.ops.aten.sum.dim_IntList) == sums


LINEARS = 2 * 7 + 1  # in a forward of `shallow("qwen2")`; some have a bias


@pytest.fixture
def kernel_runs(monkeypatch):
    """Has the linear kernel chosen as on AMD Zen 3, and collects the rows of each of its runs."""
    rows = []

    def counting(variant):
        return lambda arguments: rows.append(variant.rows or "many") or compiler.kernel_for(variant)(arguments)

    monkeypatch.setattr(products, "processor", lambda: "znver3")
    monkeypatch.setattr(widening, "is_emulated", lambda dtype: dtype.itemsize == 2)
    monkeypatch.setattr(products, "kernel_for", counting)
    monkeypatch.setattr("cachekit.engine.runner.LEAST_PRODUCT", 1)
    return rows


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_runs_the_linear_kernel(kernel_runs, monkeypatch, compile):
    # The rewritten graph runs as it is. Inductor would take many seconds, and only calls the operator.
    monkeypatch.setattr("torch._inductor.compile", lambda module, *args: module)
    model = copy.deepcopy(shallow("qwen2"))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.copy_(torch.linspace(-1, 1, len(parameter)))  # they start at 0
    state = cachekit.prefill(model, tokens(2, 20), compile=compile)
    for token in tokens(2, 2):  # a graph's first step is also taken eagerly
        kernel_runs.clear()
        state.step(token)
        assert_right(model, state)
    assert kernel_runs == [2] * LINEARS


@pytest.mark.parametrize(
    ("threads", "dtype", "runs"), [(1, torch.float32, 0), (2, torch.float32, LINEARS), (1, torch.bfloat16, LINEARS)]
)
def test_one_row_runs_the_linear_kernel_only_where_that_pays(kernel_runs, monkeypatch, threads, dtype, runs):
    state = cachekit.prefill(copy.deepcopy(shallow("qwen2")).to(dtype), tokens(1, 20), compile=False)
    assert kernel_runs[: LINEARS - 1] == ["many"] * (LINEARS - 1)
    kernel_runs.clear()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    state.step(tokens(1, 1)[0])
    assert kernel_runs == [1] * runs


def test_patched_generate_runs_the_linear_kernel(kernel_runs):
    model = shallow("qwen2")
    with cachekit.patch(compile=False):
        result = model.generate(tokens(2, 20), max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    close(torch.stack(result.logits, 1), model(result.sequences[:, :-1], use_cache=False).logits[:, 19:])
    assert kernel_runs == ["many"] * (LINEARS - 1) + [2] * 3 * LINEARS


@pytest.mark.parametrize(("width", "runs"), [(64, 0), (384, 8)])
def test_a_narrow_model_steps_without_the_linear_kernel(kernel_runs, monkeypatch, width, runs):
    monkeypatch.setattr("cachekit.engine.runner.LEAST_PRODUCT", LEAST_PRODUCT)
    model = zoo.tiny_model("llama", hidden_size=width, intermediate_size=width, num_hidden_layers=1)
    state = cachekit.prefill(model, tokens(2, 5), compile=False)
    kernel_runs.clear()
    state.step([4, 5])
    assert kernel_runs == [2] * runs
    assert_right(model, state)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_step_that_calls_mostly_idle_experts_goes_without_the_linear_kernel(kernel_runs, rows):
    state = cachekit.prefill(model := shallow("jetmoe"), tokens(rows, 5), compile=False)
    kernel_runs.clear()
    state.step([4] * rows)
    assert bool(kernel_runs) == (rows == 3)
    assert_right(model, state)


def test_compiled_code_is_kept_on_disk_and_rebuilt_if_damaged(fresh, monkeypatch):
    compiled, original = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args, **more: compiled.append(1) or original(*args, **more))
    for expected, damage in [(1, False), (1, True), (2, False)]:
        compiler.kernel_for.cache_clear()
        assert compiler.kernel_for(LinearVariant("float32", 1, 32)) and len(compiled) == expected
        (file,) = (fresh / "kernels").iterdir()
        if damage:
            file.write_bytes(file.read_bytes()[:-40])


@pytest.fixture
def homeless(fresh, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)  # which knows no user
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.chdir(fresh)
    return fresh


def test_a_named_cache_folder_needs_no_home(homeless):
    assert compiler.kernel_for(LinearVariant("float32", 1, 32))
    assert len(list(homeless.glob("kernels/*"))) == 1


@pytest.mark.filterwarnings("error:cachekit")
def test_with_no_folder_at_all_things_run_and_nothing_is_kept(homeless, monkeypatch):
    launched = []
    monkeypatch.delenv("CACHEKIT_CACHE")
    monkeypatch.setattr("cachekit.graphs.background.Build.result", lambda build: launched.append(1))  # start no child
    model = copy.deepcopy(shallow("llama"))
    state = cachekit.prefill(model, tokens(1, 20), compile="background")
    state.step(tokens(1, 1)[0])
    assert_right(model, state)
    assert launched and not list(homeless.iterdir())


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_everything_works_with_the_kernels_off(fresh, monkeypatch, memory):
    monkeypatch.setenv("CACHEKIT_KERNELS", "0")
    state = cachekit.prefill(tiny("gemma2"), tokens(2, 40), **options_for(memory))
    state.step(tokens(2, 1)[:, 0])
    assert_right(tiny("gemma2"), state)
    assert not list(fresh.iterdir())


def test_the_processor_has_a_name_with_the_kernels_off(fresh, monkeypatch):
    name = compiler.processor()
    monkeypatch.setenv("CACHEKIT_KERNELS", "0")
    compiler.processor.cache_clear()
    assert compiler.processor() == name != ""
    monkeypatch.setattr(products, "processor", lambda: "znver4")
    assert not products.kernel_pays(torch.float32, 4)
