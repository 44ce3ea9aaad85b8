import json

import mlx.core as mx
import pytest

from swiglu_mlx.step.planning.memory import Footprint
from swiglu_mlx.step.probes import Probes
from tests.support import tiny_models

CONFIG = """
iters: 3
num_layers: 2
optimizer: sgd
learning_rate: 1e-1
lora_parameters: {rank: 4, scale: 2.0, dropout: 0.0}
"""
# One token for each character, and an end token after the completion.
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}"
)


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """A tiny model, and a data set of short even rows."""
    model, data = tiny_models.save(tmp_path_factory.mktemp("tiny"))
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "chat_template": CHAT_TEMPLATE}))
    return model, data


@pytest.fixture
def uncompiled():
    mx.disable_compile()  # compiling for a CPU is slow
    yield
    mx.enable_compile()


@pytest.fixture
def lora(folders, uncompiled, tmp_path, monkeypatch):
    """The arguments for three steps of training, in an empty folder. Later flags override them."""
    monkeypatch.chdir(tmp_path)
    # Measuring memory would double the time of a tiny run. test_memory.py turns it on again.
    monkeypatch.setattr(Probes, "_measure", lambda *_: Footprint(0, 0))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # mlx-lm sets it, so have it restored
    (tmp_path / "base.yaml").write_text(CONFIG)
    for name, folder in zip(("model", "data"), folders, strict=True):
        (tmp_path / name).symlink_to(folder)
    return ["lora", "--model", "model", "--data", "data", "-c", "base.yaml", "--train"]
