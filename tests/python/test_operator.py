"""The call under torch.compile, other tracers and autograd."""

import gc

import pytest
import torch
import torch._inductor.config
from harness import BLOCK
from python_support import HIDDEN, TOKEN_IDS, assert_close, slow, small_glm
from torch.fx.experimental.proxy_tensor import make_fx

import glm_offload
from glm_offload import Client, RemoteMLP, offload

NO_BACKWARD = "no backward pass, and a gradient reached offloaded layer"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_operator_passes_torchs_own_checks(client, x):
    client.forward_dense(0, x)  # Registers it.
    for rows in [x, x.transpose(0, 1), x[:0], torch.randn(40_000, HIDDEN)]:
        torch.library.opcheck(
            torch.ops.glm_offload.forward_dense, (rows, client._name, 0, "mlp", None, "")
        )


# With no kernel to generate and no instruction set to try, this needs no C++ compiler.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_inductor_compiles_calls_whole_for_any_number_of_rows(client, server):
    @torch.compile(fullgraph=True, dynamic=True)
    def compiled(x):
        return client.forward_dense(2, client.forward_dense(0, x.T), scope="block")

    for rows, stance in [(5, "default"), (9, "fail_on_recompile")]:
        x = torch.randn(HIDDEN, rows)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x), server.forward(2, server.forward(0, x.T), BLOCK))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
@torch.no_grad()
def test_an_offloaded_model_compiles_without_a_break(glm_server, backend):
    model = offload(small_glm(), glm_server.target)
    model.set_experts_implementation("batched_mm")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for token_ids in [TOKEN_IDS, TOKEN_IDS.flip(1)]:
        before = glm_server.metric("tokens_total")
        logits = compiled(token_ids, use_cache=False).logits
        assert glm_server.metric("tokens_total") - before == 2 * token_ids.numel()
        assert_close(logits, small_glm()(token_ids).logits)


def test_out_and_errors_under_compile(client, server, x):
    compiled = torch.compile(client.forward_dense, fullgraph=True, backend="aot_eager")
    out = torch.zeros_like(x)
    compiled(0, x, out=out)
    assert torch.equal(out, server.forward(0, x))
    with pytest.raises(glm_offload.NotFoundError):
        compiled(1, x)


def test_a_compiled_module_calls_its_own_client(server, gate, x):
    def compiled(target):
        return torch.compile(RemoteMLP(Client(target), 0), fullgraph=True, backend="aot_eager")

    gate.open()
    assert torch.equal(compiled(server.target)(x), compiled(gate.target)(x))
    assert gate.arrived == 1


TRACERS = {
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "make_fx": lambda module, x: make_fx(lambda x: module(x))(x),
    "fx": lambda module, x: torch.fx.symbolic_trace(torch.nn.Sequential(module)),
    "jit": lambda module, x: torch.jit.trace(module, x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_call_and_not_its_result(client, server, x, tracer):
    traced = TRACERS[tracer](RemoteMLP(client, 0), x)
    assert torch.equal(traced(-x), server.forward(0, -x))


def test_a_graph_that_outlives_its_client_says_so(server, x):
    traced = TRACERS["make_fx"](RemoteMLP(Client(server.target), 0), x)
    gc.collect()
    with pytest.raises(RuntimeError, match="no longer exists"):
        traced(x)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=slow)])
def test_forward_works_with_gradients_on_and_backward_fails(client, server, x, backend):
    def block(x):
        return x + client.forward_dense(2, x)

    y = (torch.compile(block, fullgraph=True, backend=backend) if backend else block)(
        x.requires_grad_()
    )
    assert torch.equal(y, x + server.forward(2, x))
    with pytest.raises(RuntimeError, match=f"{NO_BACKWARD} 2"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_gradients_fail(client, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.clone())
        with pytest.raises(ValueError, match="forward-mode"):
            client.forward_dense(0, dual)


def test_only_layers_after_the_offloaded_ones_can_be_trained(glm_server):
    local, model = small_glm(), offload(small_glm(), glm_server.target)
    for each in [local, model]:
        each.model.layers[2].requires_grad_()
        each(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    ours, theirs = (each.model.layers[2].self_attn.o_proj.weight.grad for each in (model, local))
    assert_close(ours.flatten(), theirs.flatten())

    with pytest.raises(RuntimeError, match=f"{NO_BACKWARD} 1"):
        model.requires_grad_()(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
