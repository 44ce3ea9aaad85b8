import json

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx_lm import fuse
from mlx_lm import lora as stock
from mlx_lm.models import llama
from mlx_lm.tuner import trainer

from swiglu_mlx.cli import main
from swiglu_mlx.cli.measure import held_bytes, relative_error
from swiglu_mlx.core import mlp
from swiglu_mlx.lm import logprobs, loss
from swiglu_mlx.lm.checkpointing import checkpointing
from swiglu_mlx.lm.patch import patch
from tests.support import tiny_models

pytestmark = pytest.mark.filterwarnings("error:lm_loss", "error:A patched")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def flags(folders, tmp_path, monkeypatch):
    """Flags for three steps, run uncompiled, as compiling for a CPU is slow."""
    monkeypatch.setattr(logprobs, "CPU_TILE_TOKENS", 32)
    monkeypatch.setattr(logprobs, "GPU_TILE_TOKENS", 32)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.yaml").write_text(CONFIG)
    mx.disable_compile()
    model, data = map(str, folders)
    yield ["--model", model, "--data", data, "--train", "-c", "base.yaml"]
    mx.enable_compile()


CONFIG = """
iters: 3
num_layers: 2
optimizer: sgd
learning_rate: 1e-1
lora_parameters: {rank: 4, scale: 2.0, dropout: 0.3}
"""


def run_stock(command, monkeypatch, *flags):
    monkeypatch.setattr("sys.argv", ["mlx_lm", *flags])
    command.main()


def updates(folder):
    """The trained factors that started at zero."""
    adapters = mx.load(f"{folder}/adapters.safetensors")
    return [adapters[name] for name in sorted(adapters) if name.endswith("lora_b")]


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(name) or original(*a, **k))
    return calls


@pytest.mark.parametrize("extra", [[], ["--grad-checkpoint"], ["--fine-tune-type", "dora"]])
def test_training_with_dropout_follows_stock_without_checkpointing(flags, extra, monkeypatch):
    lean, tiled = (
        count_calls(monkeypatch, mlp, "tail"),
        count_calls(monkeypatch, loss, "weighted_sum"),
    )
    assert main(["lora", *flags, *extra]) == 0
    plain = [flag for flag in extra if flag != "--grad-checkpoint"]
    run_stock(stock, monkeypatch, *flags, *plain, "--adapter-path", "stock")
    assert lean
    assert len(tiled) == 3
    assert all(update.any() for update in updates("stock"))
    assert relative_error(updates("adapters"), updates("stock")) < 1e-4


@pytest.mark.parametrize(
    ("extra", "config", "expected"),
    [
        ([], "", False),
        (["--recompute"], "", True),
        (["--grad-checkpoint"], "", True),
        ([], "recompute: true", True),
        ([], "grad_checkpoint: true", True),
    ],
)
def test_recompute_comes_from_flags_or_config(
    flags, extra, config, expected, tmp_path, monkeypatch, capsys
):
    (tmp_path / "base.yaml").write_text(CONFIG + config)
    recomputed = count_calls(monkeypatch, mlp, "_default_tile")
    main(["lora", *flags, *extra, "--iters", "1"])
    assert bool(recomputed) == expected
    printed = capsys.readouterr().out
    assert "patched    2  model.layers.*.mlp" in printed
    assert "Peak memory: " in printed


def test_adapters_load_generate_and_fuse_in_stock_mlx_lm(flags, folders, monkeypatch, capsys):
    main(["lora", *flags, "--grad-checkpoint", "--test"])
    assert "Test loss" in capsys.readouterr().out
    base = str(folders[0])
    run_stock(fuse, monkeypatch, "--model", base, "--save-path", "fused")
    model, tokenizer = mlx_lm.load(base, adapter_path="adapters")
    assert len(list(mlx_lm.stream_generate(model, tokenizer, "1 and", max_tokens=3))) == 3
    ids = mx.array([tokenizer.encode("1 and")])
    assert relative_error(mlx_lm.load("fused")[0](ids), model(ids)) < 1e-4
    assert relative_error(mlx_lm.load(base)[0](ids), model(ids)) > 1e-2


def test_mlx_lm_is_left_as_it_was_even_after_an_error(flags):
    def snapshot():
        return [dict(vars(space)) for space in (stock, trainer, llama.TransformerBlock)]

    before = snapshot()
    main(["lora", *flags, "--grad-checkpoint", "--iters", "1"])
    with pytest.raises(ValueError, match="batch_size"):
        main(["lora", *flags, "--grad-checkpoint", "--batch-size", "99"])
    assert snapshot() == before


def test_a_bad_recompute_setting_is_refused(flags, tmp_path):
    (tmp_path / "base.yaml").write_text(json.dumps({"recompute": "often"}))
    with pytest.raises(SystemExit, match="true or false, received 'often'"):
        main(["lora", *flags])


def test_help_lists_our_flag_with_those_of_mlx_lm(capsys):
    with pytest.raises(SystemExit):
        main(["lora", "--help"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("swiglu-mlx lora", "--recompute", "--mask-prompt"))


def two_steps(model, data, compiled):
    mx.random.seed(1)
    state = [model.state, mx.random.state]

    def step(data):
        return nn.value_and_grad(model, loss.lm_loss)(model, *data)[1]

    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    return step(data), step(data)


def test_compiled_checkpointing_replays_dropout_and_draws_anew_each_step():
    model = tiny_models.adapted(tiny_models.build(), dropout=0.3)
    data = tiny_models.batch()
    expected = two_steps(model, data, compiled=False)
    patch(model, recompute=True)
    with checkpointing(model.layers):
        found = two_steps(model, data, compiled=True)
    assert relative_error(found, expected) < 1e-4
    assert relative_error(*found) > 0.1


def test_checkpointed_blocks_hold_little():
    model = tiny_models.build(num_hidden_layers=8, vocab_size=8)
    data = tiny_models.batch(4, 31, vocabulary=8)
    mx.eval(model.state, data)

    def held():
        return held_bytes(lambda: nn.value_and_grad(model, trainer.default_loss)(model, *data))

    with checkpointing(model.layers):
        checkpointed = held()
    assert checkpointed < held() / 5


def test_a_checkpointed_block_may_take_keywords_and_return_any_tree():
    class Block(nn.Linear):
        def __call__(self, x, *, gain, label):
            y = nn.Linear.__call__(self, x) * gain
            return y, None, {"best": mx.stop_gradient(y.argmax()), "label": label}

    block, x = Block(4, 4), mx.random.normal((3, 4))

    def objective(x, gain):
        y, nothing, notes = block(x, gain=gain, label="a")
        assert (nothing, notes["label"]) == (None, "a")
        return y.flatten()[notes["best"]] ** 2

    grad = mx.grad(objective, argnums=(0, 1))
    with checkpointing([block]):
        found = grad(x, mx.array(2.0))
    assert relative_error(found, grad(x, mx.array(2.0))) < 1e-6


@pytest.mark.filterwarnings("ignore:Block is not checkpointed")
def test_a_block_that_writes_to_a_cache_keeps_its_gradient():
    class Block(nn.Linear):
        def __call__(self, x, cache):
            cache.append(nn.Linear.__call__(self, x))
            return x

    block, x = Block(4, 4), mx.random.normal((3, 4))

    def objective(x):
        cache = []
        return (block(x, cache) * cache[0]).sum()

    with checkpointing([block]):
        found = mx.grad(objective)(x)
    assert relative_error(found, mx.grad(objective)(x)) < 1e-6
