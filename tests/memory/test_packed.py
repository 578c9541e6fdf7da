import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cachekit
from cachekit import CacheError
from cachekit.backends.native import Native
from cachekit.memory import codes
from cachekit.plan.packing import Packing
from tests import zoo
from tests.helpers import PACKED, assert_right, left_padded, tiny, tokens
from tests.memory.stored import Stored
from tests.rounding import follow

LAYOUTS = [Packing(backend, bits, bits) for backend in ("native", "quanto", "hqq") for bits in (8, 4, 2)]
every_layout = pytest.mark.parametrize(
    "layout", [*LAYOUTS, Packing("fp8", 8, 8)], ids=lambda p: f"{p.backend}{p.key_bits}"
)


def data(count, width=64, rows=1, seed=0):
    return torch.randn(2, rows, 2, count, width, generator=torch.Generator().manual_seed(seed))


def stored(pair, layout, steps=None, real=None):
    store = Stored(packing=layout)
    for keys, values in pair.split(steps or pair.shape[3], 3):
        store.add(keys, values, real)
    return store.read()


def quantized(model, **config):
    return cachekit.prepare_cache(model, cache_implementation="quantized", cache_config=config)


@every_layout
@pytest.mark.parametrize("width", [6, 64, 80, 96, 256])
def test_the_error_fits_the_width_and_the_ends_stay_exact(layout, width):
    pair = data(200, width)
    error = stored(pair, layout) - pair
    assert 0 < error[..., 4:128, :].std() < (0.04 if layout.floating else {8: 0.008, 4: 0.11, 2: 0.55}[layout.key_bits])
    assert not error[..., :4, :].any() and not error[..., -32:, :].any()


@every_layout
def test_a_token_is_quantized_once(layout):
    store, pair = Stored(packing=layout), data(600)
    store.add(*pair[..., :208, :])
    before = store.read()[..., :128, :]
    for keys, values in pair[..., 208:, :].split(7, 3):
        store.add(keys, values)
    assert torch.equal(store.read()[..., :128, :], before)


@every_layout
def test_scales_follow_the_data(layout):
    pair = data(300)
    pair[..., 64:, :] *= 200
    found = stored(pair, layout, [1, 63, *[1] * 236])
    assert (found - pair)[..., 64:, :].std() < 0.55 * 200 and (found - pair)[..., :64, :].std() < 0.55


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_constants_outliers_and_extremes_stay_finite(layout, dtype):
    large = min(torch.finfo(dtype).max, 1e30)
    pair = data(200).to(dtype)
    pair[..., :64, :] = 3.5
    pair[..., 70, 5] = large
    pair[..., 80:100:2, :], pair[..., 81:100:2, :] = large, -large
    found = stored(pair, layout)
    assert found.isfinite().all() and torch.equal(found[0, ..., :64, :], pair[0, ..., :64, :])


def test_padding_widens_no_range_and_first_tokens_are_each_rows_own():
    pair, real = data(300, rows=2), left_padded(300, 0, 126).bool()
    pair[:, 1, :, :126] = 1e6
    pair[:, 1, :, 140:150] = 1e6
    real[1, 140:150] = False
    error = (stored(pair, Packing(), real=real) - pair)[:, 1]
    assert error[:, :, real[1]].abs().max() < 0.6
    assert not error[:, :, 126:130].any() and error[:, :, 130].any()


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "bloom"])
def test_a_bare_call_tells_the_cache_of_padding(name):
    model, mask = tiny(name), left_padded(40, 0, 13)
    model(tokens(2, 40), attention_mask=mask, cache=(cache := quantized(model, **PACKED)))
    assert [track.sinks.base for track in cache.core.pager.groups[0].tracks] == [0, 13]


def test_four_bits_hold_under_5_2_bits_a_value_at_8000_tokens():
    model = zoo.tiny_model("llama", head_dim=64).bfloat16()
    cache = quantized(model)
    for keys, values in data(8000).bfloat16().split([7000, *[10] * 100], 3):
        cache.update(keys, values, 0)
    assert 4.5 < 8 * cache.nbytes / (2 * 2 * 8000 * 64) <= 5.2
    planned = cachekit.plan_cache(model, length=8000, cache_implementation="quantized").nbytes
    assert 0.97 * planned < 4 * cache.nbytes <= planned


@pytest.mark.parametrize("backend", ["native", "quanto", "hqq", "fp8"])
def test_each_backend_serves_a_model_with_an_odd_head_size(backend):
    model = zoo.tiny_model("llama", head_dim=80)
    follow()
    state = cachekit.prefill(
        model, tokens(2, 60), left_padded(60, 0, 9), cache=quantized(model, **PACKED, backend=backend)
    )
    state.step(tokens(2, 1)[:, 0])
    assert_right(model, state)


def test_quanto_and_hqq_really_choose_the_ranges():
    from hqq.core.quantize import Quantizer

    lines = data(1)[0, 0, :, 0]
    scale, zero = Packing("quanto").quantizer.ranges(lines, 4)
    torch.testing.assert_close(torch.cat([zero, zero + 15 * scale], 1), torch.stack(tuple(lines.aminmax(dim=1)), 1))
    backend = Packing("hqq").quantizer
    assert backend.quantizer is Quantizer and not torch.allclose(backend.ranges(lines, 4)[1], zero)


def test_a_small_window_and_recurrent_state_stay_exact_and_the_plan_says_so():
    notes = [layer.note for layer in cachekit.plan_cache(tiny("gemma2"), cache_implementation="quantized").layers]
    assert notes[:2] == ["exact: the window is too small to gain", "4-bit keys, 4-bit values (native)"]
    assert cachekit.plan_cache(tiny("mamba"), cache_implementation="quantized").layers[0].note == "exact"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bits": 4}, "keys are backend, nbits"),
        ({"nbits": 3}, "8, 4 or 2"),
        ({"value_bits": 4.0}, "8, 4 or 2"),
        ({"backend": "gptq"}, "native, quanto, hqq, fp8"),
        ({"backend": "fp8", "nbits": 4}, "packs 8 bits"),
        ({"q_group_size": 30}, "multiple of 4"),
        ({"residual_length": -1}, "at least 0"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(CacheError, match=message):
        quantized(tiny("llama"), **config)


@pytest.mark.parametrize(
    "config", [{"backend": "HQQ", "axis-key": 1, "axis-value": 1}, {"backend": "quanto", "axis_key": 0}]
)
def test_stocks_axes_are_taken_with_a_warning(config):
    with pytest.warns(UserWarning, match="no effect"):
        assert quantized(tiny("llama"), nbits=4, **config).plan.packing.backend == config["backend"].lower()


@pytest.mark.slow
def test_a_missing_library_fails_in_the_constructor_and_not_in_the_planner(tmp_path):
    """In an environment that has every installed package but these two."""
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not entry.name.startswith(("hqq", "optimum")):
            (tmp_path / entry.name).symlink_to(entry)
    script = f"""
import sys; sys.path[:0] = [{str(Path(cachekit.__file__).parents[1])!r}, {str(tmp_path)!r}]
import cachekit, transformers
for backend in ("quanto", "hqq"):
    options = dict(cache_implementation="quantized", cache_config=dict(backend=backend))
    plan = cachekit.plan_cache(transformers.LlamaConfig(), **options)
    try:
        cachekit.Cache(plan)
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-S", "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install optimum-quanto" in output and "pip install hqq" in output


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_keys_rounded_for_their_queries_err_less_in_products_with_them(bits):
    torch.manual_seed(0)
    keys, queries = torch.randn(3, 32, 64), torch.randn(200, 4) @ torch.randn(4, 32)
    nearest, ranges = codes.encode(keys, bits, Native(bits, bits), torch.float32)
    plain, suited = (
        (queries @ (codes.decode(own, ranges, bits, 64, None) - keys)).norm()
        for own in (nearest, codes.encode_for(queries.T @ queries, keys, ranges, bits))
    )
    assert suited < 0.6 * plain
    assert codes.encode_for(torch.zeros(32, 32), keys, ranges, bits).equal(nearest)
