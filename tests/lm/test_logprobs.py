import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRAEmbedding, LoRALinear

from swiglu_mlx import device, token_logprobs
from swiglu_mlx.cli.measure import peak_bytes
from swiglu_mlx.lm import logprobs
from swiglu_mlx.lm.head import as_head
from swiglu_mlx.transforms.calls import take_over
from tests.layer.test_transforms import NESTINGS
from tests.lm.tiles import small_tiles  # noqa: F401
from tests.support.compare import assert_close

pytestmark = pytest.mark.filterwarnings("error:token_logprobs")  # a fallback would prove nothing

WIDTH, VOCABULARY = 32, 64


def plain(head, hidden, targets):
    logits = getattr(head, "as_linear", head)(hidden).astype(mx.float32)
    normalized = logits - mx.logsumexp(logits, -1, keepdims=True)
    return mx.take_along_axis(normalized, targets[..., None], -1).squeeze(-1)


def tokens(shape=(2, 27), dtype=mx.float32, vocabulary=VOCABULARY):
    return mx.random.normal((*shape, WIDTH)).astype(dtype), mx.random.randint(0, vocabulary, shape)


def step(fn, head, hidden, targets):
    """The log-probabilities, and the gradients of a loss that weighs each of them differently."""

    def loss(params, hidden):
        values = fn(head.update(params), hidden, targets)
        return mx.sin(values).sum(), values

    params = head.trainable_parameters()
    result = mx.value_and_grad(loss, (0, 1))(params, hidden)
    head.update(params)
    return result


def assert_matches_plain(head, data, tolerance=2e-5, fn=token_logprobs, expected=plain):
    assert_close(step(fn, head, *data), step(expected, head, *data), tolerance)


def linear():
    return nn.Linear(WIDTH, VOCABULARY)


def embedding():
    return nn.Embedding(VOCABULARY, WIDTH)


def adapter(kind, base):
    head = kind.from_base(base.freeze(), r=4, scale=2.0)
    head.lora_b = 0.1 * mx.random.normal(head.lora_b.shape)
    return head


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.embedding = nn.RMSNorm(WIDTH), embedding()

    def __call__(self, hidden):
        return 2 * mx.tanh(self.embedding.as_linear(self.norm(hidden)) / 2)


HEADS = {
    "linear": linear,
    "eval mode": lambda: linear().eval(),
    "embedding": embedding,
    "quantized": lambda: linear().to_quantized(32, 4),
    "quantized embedding": lambda: embedding().to_quantized(32, 4),
    "lora": lambda: adapter(LoRALinear, linear()),
    "qlora": lambda: adapter(LoRALinear, linear().to_quantized(32, 4)),
    "dora": lambda: adapter(DoRALinear, linear()),
    "adapted embedding": lambda: adapter(LoRAEmbedding, embedding()),
    "soft cap": Capped,
    "two layers": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), linear()),
}


@pytest.mark.parametrize("kind", HEADS)
def test_values_and_gradients_match_the_plain_form(kind):
    assert_matches_plain(HEADS[kind](), tokens())


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.bfloat16, 0.03), (mx.float16, 0.004)])
def test_half_precision_gives_float32(dtype, tolerance):
    head = embedding()
    head.set_dtype(dtype)
    assert_matches_plain(head, tokens(dtype=dtype), tolerance)


@pytest.mark.parametrize("shape", [(), (1,), (50,), (2, 3, 9)])
def test_any_leading_shape(shape):
    assert_matches_plain(linear(), tokens(shape))


def test_no_tokens_give_an_empty_result():
    found = token_logprobs(linear(), *tokens((3, 0)))
    assert (found.shape, found.dtype) == ((3, 0), mx.float32)


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_method_of_a_module_is_tiled(taken_over):
    def through_a_custom_function(as_linear, head, hidden):
        return mx.custom_function(lambda logits: logits)(as_linear(head, hidden))

    head = embedding()
    if taken_over:
        take_over(head, through_a_custom_function, "as_linear")
    assert_matches_plain(head, tokens(), fn=lambda h, *data: token_logprobs(h.as_linear, *data))


@pytest.fixture(params=["own device", "fused kernels"])
def either_route(request, monkeypatch):
    """The GPU's route on any device, with a cross-entropy that has one gradient and no more."""
    if request.param == "own device":
        return

    def refuse(*_):
        raise NotImplementedError

    def kernel(forward, backward=refuse):
        function = mx.custom_function(lambda *args: forward(*map(mx.stop_gradient, args)))
        function.vjp(backward)
        function.jvp(refuse)
        return function

    def gradient(logits, targets, d_losses):
        one_hot = targets[:, None] == mx.arange(logits.shape[-1])
        return d_losses[:, None] * (mx.softmax(logits, -1) - one_hot)

    def backward(inputs, d_losses, _):
        return kernel(gradient)(*inputs, d_losses), mx.zeros_like(inputs[1])

    monkeypatch.setattr(mx.fast, "cross_entropy", kernel(logprobs._unfused, backward))
    monkeypatch.setattr(device, "gpu_backend", lambda: "metal")


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("nesting", NESTINGS, ids=lambda n: "-".join(t.__name__ for t in n))
def test_gradient_of_nested_transforms(nesting):
    head, (hidden, targets) = linear(), tokens((26,))
    params = head.trainable_parameters()

    def nested(fn, nesting):
        def function(params, x):
            return x * fn(head.update(params), x, targets)[:, None] / 4

        for transform in nesting:
            function = transform(function)
        return mx.value_and_grad(lambda *args: mx.sin(function(*args)).sum(), (0, 1))(
            params, hidden
        )

    expected = nested(plain, [transform for transform in nesting if transform is not mx.checkpoint])
    assert_close(nested(token_logprobs, nesting), expected, 1e-3)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("axes", [(0, 0), (None, 0)])
@pytest.mark.parametrize("length", [5, 26])
def test_vmap_over_targets(axes, length):
    head, (hidden, targets) = linear(), tokens((2, length))
    given = hidden[0] if axes[0] is None else hidden
    found = mx.vmap(lambda *data: token_logprobs(head, *data), axes)(given, targets)
    assert_close(found, plain(head, mx.broadcast_to(given, hidden.shape), targets))


def test_compiled_calls_follow_the_weights():
    head, data = linear(), tokens()
    compiled = mx.compile(lambda *data: token_logprobs(head, *data), inputs=head.state)
    for _ in range(2):
        head.weight = 2 * head.weight
        assert_close(compiled(*data), plain(head, *data))


def test_a_negative_target_gives_zero_and_no_gradient_even_from_infinite_states():
    head, (hidden, targets) = linear(), tokens()
    kept = mx.arange(27) % 3 > 0
    data = mx.where(kept[:, None], hidden, mx.inf), mx.where(kept, targets, -100)
    expected = step(lambda *args: plain(*args) * kept, head, hidden, targets)
    assert_close(step(token_logprobs, head, *data), expected)


@pytest.mark.parametrize("target", [VOCABULARY, 2**32 + 1])
def test_a_target_beyond_the_vocabulary_gives_nan_there_alone(target):
    hidden, _ = tokens((3,))
    found = token_logprobs(linear(), hidden, mx.array([1, target, 2], mx.int64))
    assert mx.isnan(found).tolist() == [False, True, False]


def test_narrow_targets_are_not_taken_for_out_of_range():
    head, (hidden, targets) = nn.Linear(WIDTH, 300), tokens()
    assert_matches_plain(head, (hidden, targets.astype(mx.uint8)))


class Counting(nn.Linear):
    def __call__(self, hidden):
        self.calls = getattr(self, "calls", 0) + 1
        return super().__call__(hidden)


class Mixing(nn.Linear):
    def __call__(self, hidden):
        return super().__call__(mx.cumsum(hidden, axis=-2))


def test_a_head_with_a_side_effect_runs_once():
    head = Counting(WIDTH, VOCABULARY)
    with pytest.warns(RuntimeWarning, match="Counting.*not be safe to repeat"):
        step(token_logprobs, head, *tokens())
    assert head.calls == 1


@pytest.mark.parametrize("shape", [(54,), (2, 27), (2, 3, 9)])
def test_a_head_that_mixes_tokens_runs_whole(shape):
    with pytest.warns(RuntimeWarning, match="may mix tokens"):
        assert_matches_plain(Mixing(WIDTH, VOCABULARY), tokens(shape))


def test_a_plain_function_keeps_its_gradients_and_warns_once():
    def of_a_function(head, *data):
        return token_logprobs(lambda hidden: head(hidden), *data)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches_plain(linear(), tokens(), fn=of_a_function)
    assert ["not a module" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


def test_bad_arguments_are_refused():
    head, (hidden, targets) = linear(), tokens()
    for arguments, error, message in [
        ((head.weight, hidden, targets), TypeError, "head to be a module, received array"),
        ((head, hidden, targets.tolist()), TypeError, "targets to be an mx.array, received list"),
        ((head, targets, targets), ValueError, "hidden to be floating.*int32"),
        ((head, hidden, targets[:, 1:]), ValueError, r"shape \(2, 27\), received .* \(2, 26\)"),
        ((head, hidden, 1.0 * targets), ValueError, "integer token ids.*float32"),
        ((head, hidden[..., 1:], targets), ValueError, r"head accepts.*\(2, 27, 31\)"),
        ((lambda x: (x,), hidden, targets), TypeError, "return an mx.array, received tuple"),
        ((lambda x: x[0], hidden, targets), ValueError, "a row of logits for each row"),
    ]:
        with pytest.raises(error, match=message):
            token_logprobs(*arguments)


@pytest.mark.default_dispatch
def test_the_peak_is_a_third_of_the_plain_form_and_grows_only_with_the_inputs():
    head = nn.Linear(WIDTH, 4096).freeze()

    def peak(fn, count):
        data = tokens((count,), vocabulary=4096)
        mx.eval(head.state, data)
        with mx.stream(mx.cpu):  # a GPU would have all these tiles in flight
            return peak_bytes(lambda: step(fn, head, *data), drained=True)

    short, long = peak(token_logprobs, 2000), peak(token_logprobs, 4000)
    assert short < peak(plain, 2000) / 3
    assert long - short < 8 * 2000 * WIDTH * 4


@pytest.mark.default_dispatch
@pytest.mark.parametrize(
    ("trained", "count", "tile"),
    [(False, 768, 768), (False, 2047, 256), (True, 8192, 8192), (True, 16384, 4096)],
)
def test_a_gpu_tiles_only_where_that_outweighs_the_buffers_in_flight(
    monkeypatch, trained, count, tile
):
    module = nn.Linear(1024, 150_000, bias=False)  # never evaluated
    head = as_head(module if trained else module.freeze(), mx.zeros((count, 1024)), 64)
    monkeypatch.setattr(device, "gpu_backend", lambda: "metal")
    assert logprobs.tile_tokens(head, count, 150_000) == tile
