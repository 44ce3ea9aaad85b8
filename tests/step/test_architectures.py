import os
from contextlib import nullcontext

import mlx.core as mx
import pytest

from swiglu_mlx import device, lm_value_and_grad, patch
from swiglu_mlx.cli.measure import relative_error
from tests.step.support import PLENTY, stock, with_start
from tests.support import architectures
from tests.support.compare import assert_close
from tests.support.mlps import uncompiled as uncompiled
from tests.support.tiny_models import adapted

REFUSED = {
    "bailing_hybrid": "depends on their length",  # only in how it chunks, but that cannot be told
    "dbrx": "cannot be traced",
    "gemma3n": "something else with a prompt cache",
    "phi3small": "later tokens",  # mlx-lm adds its causal mask to the scores, as ones and zeros
    "plamo3": "something else with a prompt cache",  # its window is then one token shorter
    "spark2_5": "cannot be traced",
}


@pytest.mark.filterwarnings("ignore:lm_loss holds", "ignore:.* is not checkpointed")
@pytest.mark.parametrize(
    "name",
    architectures.swept(
        *("cohere2", "deepseek_v3", "gemma3n", "gemma4_text", "gpt2", "gpt_oss"),
        *("lfm2", "llama4", "mamba2", "phi3", "phi3small"),
    ),
)
def test_an_architecture_gets_the_results_of_mlx_lm(name, monkeypatch):
    """Patched, adapted, tiled, checkpointed, sharing a start and remembering."""
    monkeypatch.setattr(
        device, "CPU", device.CPU._replace(min_tile_elements=1, min_head_tile_tokens=16)
    )
    model, data = architectures.build(name), with_start()
    adapted(model, blocks=2, **({"keys": ["mlp.up_proj"]} if name == "gemma3n" else {}))
    expected_loss, expected_grads = stock(model, data)
    mx.eval(expected_loss, expected_grads)
    patch(model)
    if os.environ.get("ALL_ARCHITECTURES") == "compiled":
        mx.enable_compile()
    step, reason = lm_value_and_grad(model, checkpoint=True, memory_limit=PLENTY), REFUSED.get(name)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=reason) if reason else nullcontext():
            loss, grads = step(*data)
        assert_close(loss, expected_loss)
        assert relative_error(grads, expected_grads) < 1e-4
    assert bool(step.positions_shared) == (name not in REFUSED)
