"""What an engine does to its weights as it loads decides how they are updated, and no update is ever silently wrong."""

import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pt2kit
import pytest
import torch
from harness import bytes_read_by
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from toy_engine import Engine, Layer, follow_steps


def weights(**shapes):
    return {name.replace("_", ".", 1): torch.randn(shape) for name, shape in shapes.items()}


def plain(layer, w):
    layer.weight.copy_(w)


def fused_shards(layer, w, v):
    layer.weight[:4].copy_(w[4:8])
    layer.weight[4:].copy_(v.narrow(0, 0, 4))


def in_a_pool(layer, w, v):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(fused_shards, layer, w, v).result()


def overwritten(layer, w, v):
    layer.weight.copy_(w)
    layer.weight[2:5, 1:3] = v[:3, :2]
    layer.weight[7].zero_()


def replaced(make):
    def load(layer, w, v):
        layer.weight.data = make(w, v)

    return load


def with_inference_mode(layer, w, v):
    with torch.inference_mode():
        layer.weight.copy_(w.T.contiguous().reshape(6, 8).to("cpu", copy=True).T)


def held_twice(layer, w, v):
    layer.weight.copy_(w)
    layer.absorbed = layer.weight.unflatten(0, (2, 4))[:, 1:3].transpose(1, 2).contiguous()


MOVES = {
    "fused shards": fused_shards,
    "a thread pool": in_a_pool,
    "an overwrite": overwritten,
    "inference mode": with_inference_mode,
    "a second copy": held_twice,
    "the loader's own tensor": replaced(lambda w, v: w),
    "columns, transposed": replaced(lambda w, v: w[:, 3:].T.contiguous()),
    "cat and stack": replaced(lambda w, v: torch.stack([torch.cat([w, v], dim=1), torch.cat([v, w], dim=-1)], dim=1)),
    "heads in another order": replaced(lambda w, v: w.view(2, 2, 2, 6).transpose(0, 1).reshape(8, 6)),
    "padding": replaced(lambda w, v: functional.pad(w, (0, 2, 1, 0))),
    "bytes": replaced(lambda w, v: w.view(torch.uint8).clone().view(torch.float32)),
}


@pytest.mark.parametrize("move", MOVES)
def test_moved_values_are_updated_as_slices(move):
    engine = follow_steps(lambda: {"a": Layer((8, 6), MOVES[move])}, weights(a_w=(8, 6), a_v=(8, 6), unused_w=3))
    assert engine.reloaded() == {} and engine.reloads == 0


def through_a_pointer(layer, w, v):
    ctypes.memmove(layer.weight.data_ptr(), w.data_ptr(), w.nbytes)


def changed_behind_the_operators(layer, w, v):
    layer.weight.copy_(w)
    ctypes.c_float.from_address(layer.weight.untyped_storage().data_ptr()).value *= 2


def by_numpy(layer, w, v):
    layer.weight.copy_(w)
    layer.weight.numpy()[:] *= 2


def in_place(layer, w, v):
    fused_shards(layer, w, v)
    layer.weight[:4] += 1


CHANGES = {
    "changed by aten.flip": lambda layer, w, v: layer.weight.copy_(w.flip(-1)),
    "changed by aten.add_": in_place,
    "cast from float32 to bfloat16": lambda layer, w, v: layer.weight.copy_(w.bfloat16()),
    "repeated": lambda layer, w, v: layer.weight.copy_(w[0]),
    "data_ptr": through_a_pointer,
    "bits differ": changed_behind_the_operators,
    "changed by aten._local_scalar_dense": lambda layer, w, v: layer.weight.fill_(w[0, 0].item()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_layer_whose_values_are_changed_is_reloaded_and_the_others_are_not(reason):
    def build():
        return {"a": Layer((8, 6), lambda layer, w, v=None: CHANGES[reason](layer, w, v)), "b": Layer(5, plain)}

    engine = follow_steps(build, weights(a_w=(8, 6), a_v=(8, 6), b_w=5))
    assert reason in engine.reloaded()["a.w"] and "b.w" not in engine.reloaded()


def unseen_copy(target, source):
    """Copies as a kernel that is bound with pybind does, of which no mode learns."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return target.copy_(source)


def into_a_buffer(layer, w):
    layer.packed = unseen_copy(layer.packed if hasattr(layer, "packed") else torch.empty(5), w.clone())


UNSEEN = {
    "a buffer": into_a_buffer,
    "an index": lambda layer, w: plain(layer, unseen_copy(torch.empty(5), w.clone())[torch.arange(5)]),
    "zeros": lambda layer, w: plain(layer, unseen_copy(torch.zeros(5), w.clone())),
}


@pytest.mark.parametrize("way", UNSEEN)
def test_values_that_native_code_moves_are_reloaded(way):
    def build():
        return {"a": Layer(0 if way == "a buffer" else 5, UNSEEN[way]), "b": Layer(5, plain)}

    assert follow_steps(build, weights(a_w=5, b_w=5)).reloaded() == {"a.w": "read, and then lost from sight"}


def test_a_weight_that_is_moved_unseen_after_the_load_is_refused():
    class Moving(Layer):
        def forward(self):
            self.weight.data = unseen_copy(torch.empty(5), self.weight)

    assert "has moved a.w" in refusal_of(lambda: {"a": Moving(5, plain), "b": Layer(5, plain)}, weights(a_w=5, b_w=5))


def test_an_update_advances_the_counter_on_which_models_key_their_caches():
    engine = follow_steps(lambda: {"a": Layer(5, plain)}, weights(a_w=5))
    before = engine.model["a"].weight._version
    pt2kit.publish("channel", weights(a_w=5))
    engine.update()
    assert engine.model["a"].weight._version > before


def test_a_large_tensor_that_numpy_changes_is_reloaded():
    engine = follow_steps(lambda: {"a": Layer((80, 60), by_numpy)}, weights(a_w=(80, 60), a_v=1))
    assert engine.reloaded()["a.w"] == "read through numpy"


def test_a_layer_is_reloaded_with_all_its_weights():
    engine = follow_steps(lambda: {"a": Layer((8, 6), in_place)}, weights(a_w=(8, 6), a_v=(8, 6)))
    assert engine.reloaded()["a.v"] == "in one layer with a.w"


def test_codes_of_eight_bits_are_slices():
    def load(layer, w, scale):
        layer.weight.data, layer.scale = w[4:].clone().T, scale[1:].clone()

    state = {"a.w": torch.randn(8, 6).to(torch.float8_e4m3fn), "a.scale": torch.rand(2, 1)}
    assert follow_steps(lambda: {"a": Layer((6, 4), load, torch.float8_e4m3fn)}, state).reloaded() == {}


def refusal_of(build, state):
    pt2kit.publish("channel", state)
    with pytest.raises(pt2kit.Error) as caught:
        Engine(build)
    assert caught.value.kind == "refused"
    return str(caught.value)


def test_a_repack_that_only_the_first_load_does_is_refused():
    def load(layer, w):
        layer.weight.copy_(w if hasattr(layer, "is_packed") else w.flip(-1))
        layer.is_packed = True

    message = refusal_of(lambda: {"a": Layer((8, 6), load)}, weights(a_w=(8, 6)))
    assert "does not give the bits of its first load for a.weight (changed by aten.flip)" in message


def test_a_reload_into_new_memory_is_refused():
    build = lambda: {"a": Layer((8, 6), replaced(lambda w, v: w + v))}  # noqa: E731
    assert "moved a parameter" in refusal_of(build, weights(a_w=(8, 6), a_v=(8, 6)))


def test_a_load_on_a_thread_that_is_not_watched_is_refused():
    def load(layer, w):
        thread = threading.Thread(target=plain, args=(layer, w))
        thread.start()
        thread.join()

    message = refusal_of(lambda: {"a": Layer(7, load), "b": Layer(5, plain)}, weights(a_w=7, b_w=5))
    assert "a.weight (written by no operator)" in message


def test_a_large_tensor_that_vanishes_into_other_code_is_refused():
    def load(layer, w):
        layer.table = w.numpy().copy()

    message = refusal_of(lambda: {"a": Layer(0, load), "b": Layer(5, plain)}, weights(a_w=5000, b_w=5))
    assert "a.w was read through numpy, and pt2kit cannot find" in message


class CachingLayer(Layer):
    def __init__(self, make):
        super().__init__((8, 6), plain)
        self.make, self.output = make, torch.zeros(2, 8)

    def forward(self):
        if not hasattr(self, "cache"):
            self.cache = self.make(self.weight)
        functional.linear(torch.ones(2, 6), self.weight).relu_()


@torch.library.custom_op("pt2kit_tests::layer", mutates_args=())
def hidden_layer(activation: torch.Tensor) -> torch.Tensor:
    CachingLayer.forward(HiddenLayer.running)
    return activation.clone()


class HiddenLayer(CachingLayer):
    def forward(self):
        HiddenLayer.running = self
        hidden_layer(torch.ones(2))


@pytest.mark.parametrize("layer", [CachingLayer, HiddenLayer])
def test_a_copy_that_the_first_forward_pass_makes_is_updated_too(layer):
    assert (
        follow_steps(lambda: {"a": layer(lambda weight: weight.T.contiguous())}, weights(a_w=(8, 6))).reloaded() == {}
    )


def test_a_result_that_the_first_forward_pass_caches_is_refused():
    message = refusal_of(lambda: {"a": CachingLayer(lambda weight: weight + 1)}, weights(a_w=(8, 6)))
    assert "a.cache (changed by aten.add)" in message


def test_a_version_that_changes_a_number_which_python_holds_is_refused():
    def load(layer, w, scale):
        plain(layer, w)
        layer.scale = float(scale)

    state = weights(a_w=5, a_scale=())
    pt2kit.publish("channel", state)
    engine = Engine(lambda: {"a": Layer(5, load)})
    pt2kit.publish("channel", state | weights(a_scale=()), new_version="other")
    with pytest.raises(pt2kit.Error, match="version other changes a.scale, which was read as a Python number"):
        engine.update()
    state |= weights(a_w=5)
    pt2kit.publish("channel", state)
    engine.update()
    engine.assert_is_fresh(state)


def test_a_second_load_by_the_engine_is_watched_and_keeps_the_copies_of_the_forward_pass():
    engine = follow_steps(lambda: {"a": CachingLayer(lambda weight: weight.T.contiguous())}, weights(a_w=(8, 6)))
    with engine.rank.loading():
        engine.model["a"].weight.data = torch.empty(8, 6)
        engine.model.load_weights(engine.rank.tensors(model_ties_head=False))
    engine.rank.attach(watches_forward=False)
    state = weights(a_w=(8, 6))
    pt2kit.publish("channel", state)
    engine.update()
    engine.assert_is_fresh(state)


def test_other_writers_and_moved_parameters_are_refused():
    engine = follow_steps(lambda: {"a": Layer(5, plain)}, weights(a_w=5))
    with pytest.raises(pt2kit.Error, match="only pt2kit may change them"):
        engine.model.load_weights(weights(a_w=5).items())
    engine.model["a"].weight.data = engine.model["a"].weight.clone()
    with pytest.raises(pt2kit.Error, match="moved a parameter"):
        engine.update()


def test_weights_that_a_sleep_has_discarded_are_written_again():
    def build():
        return {"a": Layer(5, plain), "b": Layer(5, lambda layer, w: plain(layer, -w))}

    state = weights(a_w=5, b_w=5)
    engine = follow_steps(build, state, steps=0)
    engine.rank.is_asleep = True
    assert engine.rank.answer("prepare", 1)["error"] == ["conflict", "the engine is asleep"]
    for parameter in engine.model.parameters():
        parameter.zero_()
    engine.rank.wake_up(was_discarded=True)
    engine.assert_is_fresh(state)


def test_a_rank_reads_only_its_own_part():
    pt2kit.publish("channel", weights(a_w=(4096, 2048), b_w=(4096, 2048)))

    def start():
        Engine(lambda: {"a": Layer((256, 2048), lambda layer, w: plain(layer, w[1024:1280]))})

    start()  # Python reads its own modules the first time.
    assert 2**21 <= bytes_read_by(start) < 2**24


def test_a_commit_that_fails_halfway_ends_the_worker():
    program = """
import torch, pt2kit
from toy_engine import Engine, Layer
pt2kit.publish("channel", {"a.w": torch.ones(5)})
engine = Engine(lambda: {"a": Layer(5, lambda layer, w: layer.weight.copy_(-w))})
pt2kit.publish("channel", {"a.w": torch.zeros(5)})
engine.reload = None
print(engine.rank.answer("commit", 2))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (1, "") and "an update failed halfway" in result.stderr
