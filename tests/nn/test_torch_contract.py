"""What torch users expect of any layer, held against each of ours on each device."""

import copy
import functools
import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.networks import (
    ALL_MODELS,
    MODELS,
    assert_same_values,
    build_model,
    compute_gradients,
    move_to_device,
    sample_signal,
)
from torch_geometric_product import use_backend

needs_float64 = pytest.mark.devices("cpu", "cuda")


@pytest.fixture(params=MODELS)
def model(request, device):
    return move_to_device(build_model(request.param), device)


@pytest.fixture
def x(model, device):
    return move_to_device(sample_signal(3), device).requires_grad_()


def assert_same_function(actual, expected, inputs):
    """The results agree, and so do their gradients for ``inputs``."""
    assert_same_values(actual, expected)
    grad_output = torch.randn_like(expected)
    assert_same_values(
        torch.autograd.grad(actual, inputs, grad_output, retain_graph=True),
        torch.autograd.grad(expected, inputs, grad_output, retain_graph=True),
    )


def concatenate(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def call_with_parameters(model, x, *parameters):
    names = [name for name, _ in model.named_parameters()]
    named_parameters = dict(zip(names, parameters, strict=True))
    return torch.func.functional_call(model, named_parameters, x)


@pytest.mark.real_device
@pytest.mark.parametrize("name", MODELS)
def test_compiles_whole_and_once_for_all_batch_sizes(name, device):
    model = move_to_device(build_model(name), device)
    # Generating C++ is slow, so each layer goes through Inductor once.
    compiler = "aot_eager" if "_" in name or name == "isotropic" else "inductor"
    dynamic = name == "high_degree" or None  # or only the batch, by marking it
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=compiler)
    for step, batch_size in enumerate([101, 2, 7]):
        x = move_to_device(sample_signal(batch_size), device).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            y = compiled(x)
        expected = model(x)
        assert_same_values(y, expected)
        inputs = [x, *model.parameters()]
        assert_same_values(  # a compiled graph cannot be retained
            torch.autograd.grad(y.square().sum(), inputs),
            torch.autograd.grad(expected.square().sum(), inputs),
        )


def test_func_grad_and_per_sample_gradients(model, x, backend):
    def compute_loss(parameters, x):
        return call_with_parameters(model, x, *parameters).square().sum()

    parameters = list(model.parameters())
    compute_gradient = torch.func.grad(compute_loss)
    per_sample = torch.func.vmap(compute_gradient, (None, 0))(parameters, x)
    for index, sample in enumerate(x):
        gradients = [gradient[index] for gradient in per_sample]
        assert_same_values(gradients, compute_gradients(model, sample))
    assert_same_values(compute_gradient(parameters, x), compute_gradients(model, x))


@needs_float64
def test_jvp_equals_finite_differences(model, x, backend):
    call = functools.partial(call_with_parameters, model)
    point = tuple(p.detach() for p in (x, *model.parameters()))
    direction = tuple(map(torch.randn_like, point))
    above, below = (
        call(*(p + step * d for p, d in zip(point, direction, strict=True)))
        for step in (1e-6, -1e-6)
    )
    _, tangent = torch.func.jvp(call, point, direction)
    assert_close(tangent, (above - below) / 2e-6, rtol=1e-5, atol=1e-5)
    with forward_ad.dual_level():
        y = call(*map(forward_ad.make_dual, point, direction, strict=True))
        assert_close(forward_ad.unpack_dual(y).tangent, tangent)


def test_vmap_over_inputs_and_over_an_ensemble(model, x):
    assert_same_values(torch.func.vmap(model, 1)(x.transpose(0, 1)), model(x))
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    stacked, _ = torch.func.stack_module_state([model, other])
    y = torch.func.vmap(lambda p: torch.func.functional_call(model, p, x))(stacked)
    assert_same_function(y, torch.stack([model(x), other(x)]), [x])


@needs_float64
@pytest.mark.real_device  # it runs a backward pass for each pair of parameters
def test_second_derivatives(model, x, backend):
    call = functools.partial(call_with_parameters, model)
    options = {"fast_mode": True, "nondet_tol": 1e-9}
    assert torch.autograd.gradgradcheck(call, (x, *model.parameters()), **options)


@pytest.mark.real_device  # it runs a backward pass for each entry
def test_jacobians_and_hessians(model, x):
    sample = x[0].detach()
    jacobian = torch.autograd.functional.jacobian(model, sample)
    assert_same_values(torch.func.jacrev(model)(sample), jacobian)
    assert_same_values(torch.func.jacfwd(model)(sample), jacobian)
    assert_same_values(
        torch.autograd.functional.jacobian(model, sample, vectorize=True), jacobian
    )

    def compute_loss(z):
        return model(z).square().sum()

    assert_same_values(
        torch.func.hessian(compute_loss)(sample),
        torch.autograd.functional.hessian(compute_loss, sample),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_half_precision(model, x, dtype, backend):
    def assert_near(actual, expected):
        tolerance = 10 * torch.finfo(dtype).eps * expected.norm()
        assert (actual - expected).norm() < tolerance

    expected = model(x)
    expected_gradient = concatenate(compute_gradients(model, x))
    model = model.float()
    x = x.detach().float()
    with torch.autocast(x.device.type, dtype):
        y = model(x)
        assert_near(model(x.to(dtype)), expected)
    assert_near(y, expected)
    gradients = torch.autograd.grad(y.float().square().sum(), model.parameters())
    assert_near(concatenate(gradients), expected_gradient)
    y = model.to(dtype)(x.to(dtype))
    assert y.dtype == dtype
    assert_near(y, expected)


def test_training_after_inference_mode(model, x):
    fresh = copy.deepcopy(model)
    with torch.inference_mode():
        y = model(x)
    assert_same_values(y, fresh(x))
    assert_same_values(compute_gradients(model, x), compute_gradients(fresh, x))


def test_non_contiguous_input_and_gradient(model, x):
    strided = x.mT.contiguous().mT.repeat_interleave(2, 0)[::2]
    assert_same_function(model(strided), model(x), [x])
    y = model(x)
    expected = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    assert_same_values(torch.autograd.grad(y.sum(), x), expected)


def test_an_empty_batch(model, x, backend):
    assert model(x[:0]).shape == (0, *model(x).shape[1:])
    assert not any(gradient.any() for gradient in compute_gradients(model, x[:0]))


def test_the_output_can_be_changed_in_place(model, x):
    assert_same_function(model(x).relu_(), model(x).relu(), [x])


def test_checkpointing(model, x):
    y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    assert_same_function(y, model(x), [x, *model.parameters()])


def save_and_load(value, *, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def test_deepcopy_and_load_state_dict(model, x):
    y = model(x)
    other = copy.deepcopy(model)
    assert_same_values(other(x), y)
    for parameter in other.parameters():
        parameter.data.uniform_(1, 2)
    assert not torch.allclose(other(x), y)
    other.load_state_dict(model.state_dict())
    assert_same_values(other(x), y)


@pytest.mark.real_device  # torch.save calls the device's own allocator
def test_pickles_and_stored_state_dicts(model, x):
    y = model(x)
    other = save_and_load(model, weights_only=False)
    assert_same_values(other(x), y)
    for parameter in other.parameters():
        parameter.data.uniform_(1, 2)
    other.load_state_dict(save_and_load(model.state_dict(), weights_only=True))
    assert_same_values(other(x), y)


@pytest.mark.real_device
def test_calls_from_several_threads(model, device):
    inputs = [move_to_device(sample_signal(3000), device) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: compute_gradients(model, x), inputs))
    assert_close(results, [compute_gradients(model, x) for x in inputs])


@pytest.fixture(scope="module")
def mesh():
    """A mesh of this process alone, which needs no communication."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ALL_MODELS)
def test_trains_under_fully_shard(name, mesh):
    """FSDP2 frees the storage of the parameters after each pass."""
    model = build_model(name)
    reference = copy.deepcopy(model)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    for _ in range(2):
        x = sample_signal(2)
        for module in (model, reference):
            optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
            optimizer.zero_grad()
            module(x).tanh().mean().backward()
            optimizer.step()
    assert_same_values(
        [parameter.grad.full_tensor() for parameter in model.parameters()],
        [parameter.grad for parameter in reference.parameters()],
    )


@pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)
@pytest.mark.parametrize("name", MODELS)
def test_a_forked_worker_after_the_parent_ran_the_kernels(name):
    model = build_model(name).requires_grad_(False)
    x = sample_signal(3000)
    expected = model(x)
    loader = torch.utils.data.DataLoader(
        [x],
        None,
        num_workers=1,
        collate_fn=model,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_close(next(iter(loader)), expected)


# At a high degree, the first call checks once that the factor is undirected.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "high_degree"])
def test_the_graph_moves_and_no_pass_reads_a_value_on_the_host(name):
    model = build_model(name).to("meta")  # whose tensors have no values to read
    assert all(
        gradient.is_meta
        for gradient in compute_gradients(model, sample_signal(3).to("meta"))
    )


@pytest.fixture(params=["torch", "triton"])
def gpu_backend(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with use_backend(request.param):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_a_cuda_graph_replays_on_new_input(name, gpu_backend):
    model = build_model(name).float().cuda()
    x = sample_signal(3).float().cuda()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model), (x,))
    other = torch.randn_like(x)
    assert_close(compute_gradients(graphed, other), compute_gradients(model, other))


@pytest.mark.parametrize("name", MODELS)
def test_no_pass_waits_for_the_gpu(name, gpu_backend):
    model = build_model(name).float().cuda()
    x = sample_signal(3).float().cuda()
    expected = compute_gradients(model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual_values = compute_gradients(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual_values, expected)


@pytest.mark.parametrize("name", ["anisotropic", "isotropic", "product", "wavelet"])
def test_float32_on_a_gpu_compiles_and_has_second_derivatives(name, gpu_backend):
    """In float64, as above, the Triton projection is not used."""

    def compute_derivatives(model, x):
        y = model(x.requires_grad_())
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, dx, torch.autograd.grad(dx.square().sum(), x)[0]

    model = build_model(name)
    x = sample_signal(3)
    expected = compute_derivatives(model, x)
    model = model.float().cuda()
    x = x.detach().float().cuda()
    gradients = compute_gradients(torch.compile(model), x)
    actual_values = [*compute_derivatives(model, x), *gradients]
    for actual, reference in zip(
        actual_values, [*expected, *compute_gradients(model, x)], strict=True
    ):
        assert (actual.cpu() - reference.cpu()).norm() <= 1e-4 * reference.norm().cpu()
