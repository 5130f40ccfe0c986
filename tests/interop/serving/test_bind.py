"""What `bind` follows, what it refuses, and the lease that each call of a bound model holds."""

import asyncio
import copy
import inspect
import pickle
import threading

import pt2kit
import pytest
import torch
import transformers
from harness import TOKENS, Scorer, compile_to, tiny_llama
from torch import nn

X = torch.linspace(-1, 1, 16).view(2, 8)


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def loaded(model):
    return pt2kit.load({name: tensor.clone() for name, tensor in model.state_dict().items()})


class Update:
    """Commits from another thread, in the middle of an answer."""

    def __init__(self, weights, state):
        self.thread = threading.Thread(target=weights.apply_delta, args=(state,))
        self.has_waited = None

    def __call__(self, *_):
        if self.has_waited is None:
            self.thread.start()
            self.thread.join(0.5)
            self.has_waited = self.thread.is_alive()


@pytest.mark.parametrize("way", ["call", "forward", "compiled", "program"])
def test_an_answer_is_of_one_version(way):
    served, new = layers(), layers()
    expected, weights = served(X), loaded(served)
    update = Update(weights, new.state_dict())
    if way == "program":
        pt2kit.bind(program := torch.export.export(served, (X,)), weights)
        call = program.module()

        class Interrupt(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                return (update() or result) if "linear" in str(function) else result

        with Interrupt():
            found = call(X)
    else:
        served[1].register_forward_pre_hook(torch.compiler.disable(update.__call__))
        pt2kit.bind(served, weights)
        call = {"call": served, "forward": served.forward, "compiled": torch.compile(served, backend="eager")}[way]
        found = call(X)
    update.thread.join()
    assert update.has_waited and torch.equal(found, expected) and torch.equal(call(X), new(X))


def test_all_the_tokens_of_a_generation_are_of_one_version():
    served, new = tiny_llama(), tiny_llama()
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, weights = served.generate(TOKENS[None], **settings), loaded(served)
    pt2kit.bind(served, weights)
    update = Update(weights, new.state_dict())
    found = served.generate(TOKENS[None], logits_processor=[lambda _, scores: update() or scores], **settings)
    update.thread.join()
    assert update.has_waited and torch.equal(torch.stack(found.logits), torch.stack(expected.logits))


def test_a_package_waits_for_a_commit():
    compile_to("in.pt2", torch.export.export(Scorer(), (TOKENS,)))
    package, weights, new, answers = torch._inductor.aoti_load_package("in.pt2"), pt2kit.load("in.pt2"), Scorer(), []
    pt2kit.bind(package, weights)
    caller = threading.Thread(target=lambda: answers.append(package(TOKENS)))
    update = Update(weights, new.state_dict())

    class Holder(Scorer):
        def forward(self):
            update()
            caller.start()
            caller.join(0.3)
            assert not answers

    pt2kit.bind(holder := Holder(), weights)
    holder()
    for thread in (update.thread, caller):
        thread.join()
    torch.testing.assert_close(answers[0], new(TOKENS))


def test_a_bound_model_is_still_an_ordinary_module():
    served, new = tiny_llama(), tiny_llama()
    signature, expected, weights = inspect.signature(served.forward), served(TOKENS[None]).logits, loaded(served)
    for _ in range(2):
        pt2kit.bind(served, weights)
    copies = [copy.deepcopy(served), pickle.loads(pickle.dumps(served))]
    exported = torch.export.export(served, (TOKENS[None],)).module()
    with pytest.raises(IndexError):
        served(TOKENS[None] + 1000)
    weights.apply_delta(new.state_dict())
    assert inspect.signature(served.forward) == signature
    assert all(torch.equal(other(TOKENS[None]).logits, expected) for other in copies)
    assert torch.equal(exported(TOKENS[None]).logits, new(TOKENS[None]).logits)


def test_a_model_compiles_into_one_graph_where_the_caller_takes_the_leases():
    served, graphs = layers(), []
    pt2kit.bind(served, weights := loaded(served))
    compiled = torch.compile(served, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(3):
        with weights.lease():
            assert torch.equal(compiled(X), served(X))
    assert len(graphs) == 1
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"inside `with weights.lease\(\)`"):
        compiled(X)

    async def outlive_another_request():
        async def other_request():
            async with weights.lease():
                pass

        task = asyncio.create_task(other_request())
        async with weights.lease():
            await task
            return compiled(X)

    assert torch.equal(asyncio.run(outlive_another_request()), served(X))
    pt2kit.bind(unleased := layers(), weights, lease=False)
    assert torch.equal(torch.compile(unleased, backend="eager", fullgraph=True)(X), served(X))


def test_code_that_was_compiled_under_a_lease_takes_its_own_without_one():
    served, new = layers(), layers()
    expected, weights, hooks = served(X), loaded(served), []
    served[1].register_forward_pre_hook(torch.compiler.disable(lambda *_: hooks[0]() if hooks else None))
    pt2kit.bind(served, weights)
    compiled = torch.compile(served, backend="eager")
    with weights.lease():
        compiled(X)
    hooks.append(update := Update(weights, new.state_dict()))
    found = compiled(X)
    update.thread.join()
    assert update.has_waited and torch.equal(found, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_bound_model_may_be_exported_and_traced():
    pt2kit.bind(served := layers(), weights := loaded(served))
    copies = [torch.export.export(served, (X,), strict=strict).module() for strict in (False, True)]
    for traced in (*copies, torch.jit.trace(served, X), torch.fx.symbolic_trace(served)):
        with weights.lease():
            assert torch.equal(traced(X), served(X))


def test_generate_runs_a_forward_that_is_compiled_into_one_graph():
    served = tiny_llama()
    settings = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    expected = served.generate(TOKENS[None], **settings)
    pt2kit.bind(served, weights := loaded(served))
    served.forward = torch.compile(served.forward, backend="eager", fullgraph=True)
    assert torch.equal(served.generate(TOKENS[None], **settings), expected) and weights


def test_a_task_may_call_the_model_while_others_hold_or_await_a_lease():
    served, new = layers(), layers()
    expected, weights = served(X), loaded(served)
    pt2kit.bind(served, weights)

    @weights.lease()
    async def request(event):
        await event.wait()
        return served(X)

    async def serve():
        event = asyncio.Event()
        holder = asyncio.create_task(request(event))
        await asyncio.sleep(0)
        (update := Update(weights, new.state_dict()))()
        waiters = [asyncio.create_task(request(event)) for _ in range(8)]
        await asyncio.sleep(0)
        assert update.has_waited and torch.equal(served(X), expected)
        event.set()
        assert torch.equal(await holder, expected)
        assert all(torch.equal(answer, new(X)) for answer in await asyncio.gather(*waiters))

    asyncio.run(serve())


class Viewer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, bias=False)
        self.register_buffer("turned", self.layer.weight.detach()[2:6].t(), persistent=False)
        self.halves = list(self.layer.weight.detach().chunk(2))

    def forward(self, x):
        return x @ self.turned + x @ self.halves[1].T


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_of_a_parameter_follow_it(device):
    with torch.device(device):
        served = Viewer()
    weights, new = loaded(Viewer()), Viewer()
    pt2kit.bind(served, weights)
    weights.apply_delta(new.state_dict())
    assert torch.equal(served(X), new(X))


def test_a_recurrent_layer_follows():
    served, new = nn.LSTM(8, 4), nn.LSTM(8, 4)
    pt2kit.bind(served, weights := loaded(served))
    weights.apply_delta(new.state_dict())
    assert torch.equal(served(X)[0], new(X)[0])


def test_a_view_of_two_parameters_is_refused():
    model, flat = layers(), torch.randn(16)
    model[0].bias, model[1].bias, model.both = nn.Parameter(flat[:8]), nn.Parameter(flat[8:]), flat
    with pytest.raises(pt2kit.Error, match="both: it shares memory with"):
        pt2kit.bind(model, loaded(model))


def test_what_would_stay_behind_is_refused_and_nothing_is_bound():
    with torch.device("meta"):
        on_meta = tiny_llama()
    with pytest.raises(pt2kit.Error, match="inv_freq: it is on the meta device"):
        pt2kit.bind(on_meta, loaded(tiny_llama()))
    assert on_meta.lm_head.weight.is_meta
    with pytest.raises(pt2kit.Error, match="1.weight: the model has no place for it"):
        pt2kit.bind(layers()[:1], loaded(layers()))
    pt2kit.bind(layers()[:1], loaded(layers()), strict=False)

    tiny_llama().save_pretrained("base")
    places = {"model": "cpu", "lm_head": "disk"}
    offloaded = transformers.LlamaForCausalLM.from_pretrained("base", device_map=places, offload_folder="offload")
    with pytest.raises(pt2kit.Error, match="lm_head: an offload hook"):
        pt2kit.bind(offloaded, pt2kit.load("base"))


def test_a_model_with_no_head_takes_the_weights_of_one_that_has_one():
    trained = tiny_llama()
    pt2kit.bind(served := tiny_llama().model, loaded(trained))
    assert torch.equal(served(TOKENS[None])[0], trained.model(TOKENS[None])[0])


def test_a_worker_shares_the_lease_of_a_caller_that_waits_for_it():
    served, new = layers(), layers()
    expected, weights, answers = served(X), loaded(served), []
    pt2kit.bind(served, weights)
    worker = threading.Thread(target=lambda: answers.append(served(X)))
    with weights.lease():
        (update := Update(weights, new.state_dict()))()
        worker.start()
        worker.join(10)
        assert answers and torch.equal(answers[0], expected)
    update.thread.join()
    assert torch.equal(served(X), new(X))


def test_a_generate_that_streams_is_of_one_version():
    class Streaming(nn.Linear):
        def generate(self):
            yield from (self(X) for _ in range(2))

    pt2kit.bind(served := Streaming(8, 8), weights := loaded(served))
    stream = served.generate()
    first = next(stream)
    (update := Update(weights, nn.Linear(8, 8).state_dict()))()
    (second,) = stream
    update.thread.join()
    assert torch.equal(first, second) and not torch.equal(first, served(X))


def test_a_model_that_was_cast_after_bind_does_not_miss_an_update_in_silence():
    pt2kit.bind(served := layers(), weights := loaded(served))
    served.double()(X.double())
    weights.apply_delta((new := layers()).state_dict())
    with pytest.raises(pt2kit.Error, match="moved or cast after bind"):
        served(X.double())
    pt2kit.bind(served.float(), weights)
    assert torch.equal(served(X), new(X))


def test_a_compiled_model_is_bound_through_its_wrapper():
    compiled = torch.compile(served := Scorer(), backend="eager", fullgraph=True)
    compiled(TOKENS)
    pt2kit.bind(compiled, weights := loaded(served))
    weights.apply_delta((new := Scorer()).state_dict())
    assert torch.equal(compiled(TOKENS), new(TOKENS))
