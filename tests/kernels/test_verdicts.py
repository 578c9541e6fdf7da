"""The self-check that all fast paths share."""

import pytest
import torch

from cachekit.kernels.verdicts import Verdict

CPU = torch.device("cpu")


def test_a_pass_reaches_other_processes_and_a_failure_does_not():
    Verdict(CPU, "good").keep()
    with (bad := Verdict(CPU, "bad")).guard():
        raise ArithmeticError("it is off")
    assert bad.skips() and not Verdict(CPU, "bad").skips()
    assert Verdict(CPU, "good").passed and not Verdict(CPU, "bad").passed


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_lack_of_memory_is_not_the_fast_paths_fault(error):
    with pytest.raises(type(error)), (verdict := Verdict(CPU)).guard():
        raise error
    assert not verdict.skips()


def test_a_failure_counts_while_the_caller_handles_a_lack_of_memory():
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        with (verdict := Verdict(CPU)).guard():
            raise ArithmeticError("it is off") from None
    assert verdict.failure == "ArithmeticError: it is off"
