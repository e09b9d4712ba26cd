"""vLLM's CPU worker with the GPU worker's start-up, and with the methods that tests call on every rank."""

# isort: off
from vllm.v1.worker.cpu_worker import CPUWorker  # it must come first, since it patches torch

# isort: on
import contextlib
import dataclasses
import functools
import gc
import logging
import sys
from unittest import mock

import torch
from vllm import logger
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.attention.backends.mla.prefill.selector import _auto_select_mla_prefill_backend
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.workspace import init_workspace_manager

import ptxcheck
from cute_kernels.plugins import fused
from cute_kernels.runtime.cache import entry_name
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.signature import signature_of
from cute_kernels.runtime.target import Target
from tests.engines.vllm_cpu import choices, graphs, stand_ins

SMS = 4  # few, so that ptxcheck has few CTAs to run
HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}

# vLLM collects garbage a dozen times to measure a GPU's memory, which is nine tenths of a tiny model's start-up.
gc.collect = lambda generation=2: 0


class Compiler:
    """An executor that notes what a GPU would compile, and launches nothing."""

    target = Target("sm_100a", SMS, has_driver=False)

    def __init__(self):
        self.kernels = {}

    def empty(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def prepare(self, kernel, **arguments):
        self._note(kernel, signature_of(arguments))
        return lambda: None

    def rehearse(self, variants):
        Rehearsal(self.target, self._note).rehearse(variants)

    @contextlib.contextmanager
    def in_charge(self):
        """Outputs are never written, and the sampler cannot take the NaNs that they may hold."""
        forward = LogitsProcessor.forward

        def zeros(*args, **kwargs):
            logits = forward(*args, **kwargs)
            return None if logits is None else logits.zero_()

        with intercepting(self), mock.patch.object(LogitsProcessor, "forward", zeros):
            yield

    def entries(self):
        return {entry_name(kernel, signature, self.target.arch) for kernel, signature in self.kernels.values()}

    def _note(self, kernel, signature):
        self.kernels[kernel, repr(signature)] = kernel, signature


@contextlib.contextmanager
def noting_host_reads(readers):
    """Add to `readers` each function of the library that reads a tensor's values, which on a GPU would wait."""

    def noting(method):
        def noted(*args, **kwargs):
            caller = sys._getframe(1)
            if caller.f_globals["__name__"].startswith("cute_kernels."):
                readers.add(caller.f_code.co_qualname)
            return method(*args, **kwargs)

        return noted

    with mock.patch.multiple(torch.Tensor, **{name: noting(getattr(torch.Tensor, name)) for name in HOST_READS}):
        yield


class Worker(CPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        # CPUWorker's own binds memory to a NUMA node, through the extension.
        gpu_worker.Worker.__init__(self, vllm_config, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        stand_ins.install(vllm_config.additional_config.get("fp8_kernel", "cutlass"))
        CudaGraphManager.capture = graphs.capture
        FixFunctionalizationPass.__call__ = lambda self, graph: None  # it is for the extension's operators

        # A process may start several engines.
        _auto_select_mla_prefill_backend.cache_clear()
        logger._print_info_once.cache_clear()
        logger._print_warning_once.cache_clear()
        self.log = []
        handler = logging.Handler()
        handler.emit = lambda record: self.log.append(record.getMessage())
        logging.getLogger("vllm.cute_kernels").handlers = [handler]

        self.at_start_up = Compiler()
        self.watching = contextlib.ExitStack()

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def load_model(self, *args, **kwargs):
        with self.at_start_up.in_charge():
            super().load_model(*args, **kwargs)

    def determine_available_memory(self):
        with self.at_start_up.in_charge():
            self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, *args, **kwargs):
        with self.at_start_up.in_charge():
            return super().initialize_from_config(*args, **kwargs)

    def compile_or_warm_up_model(self):
        # `kernel_warmup` tunes FlashInfer and DeepGEMM.
        with self.at_start_up.in_charge(), mock.patch.object(gpu_worker, "kernel_warmup"):
            return gpu_worker.Worker.compile_or_warm_up_model(self)

    def watch(self, executor, fault):
        """Until `report`, launches go to "ptxcheck", to the "reference", or to a "compiler" that runs none."""
        self.steps = []
        self.session = None
        self.compiler = Compiler()
        self.host_readers = set()
        if executor == "ptxcheck":
            self.session = self.watching.enter_context(ptxcheck.checking(sms=SMS))
        elif executor == "compiler":
            self.watching.enter_context(self.compiler.in_charge())
            self.watching.enter_context(noting_host_reads(self.host_readers))
        if fault is not None:
            self.watching.enter_context(FAULTS[fault]())

        self.choices = choices.Recorder(self.get_model(), self.watching)
        prepare_inputs = self.model_runner.prepare_inputs

        def note_step(scheduled, state, graph, *args):
            batch = prepare_inputs(scheduled, state, graph, *args)
            self.choices.batch = batch
            self.steps.append(
                {
                    "new_tokens": batch.num_scheduled_tokens.tolist(),
                    "padding": batch.num_tokens_after_padding - batch.num_tokens,
                    "graph": graph.cg_mode.name,
                }
            )
            return batch

        self.watching.enter_context(mock.patch.object(self.model_runner, "prepare_inputs", note_step))

    def report(self):
        self.watching.close()
        launches = self.session.launches if self.session else []
        needed = {launch.binary.folder.name for launch in launches} | self.compiler.entries()
        return {
            "steps": self.steps,
            "launches": [launch.kernel for launch in launches],
            "host_readers": self.host_readers,
            "choices": self.choices.by_layer,
            "needed": needed,
            "compiled_late": needed - self.at_start_up.entries() if needed else set(),
        }

    def get_log(self):
        return self.log

    def set_cache_scales(self, k_scale, v_scale=1.0):
        """Each is a number, or a list with one a head. The buffers stay the same objects, as in vLLM's loading."""
        for layer in self.compilation_config.static_forward_context.values():
            if not hasattr(layer, "_k_scale"):  # an indexer's cache
                continue
            for buffer, scale in ((layer._k_scale, torch.tensor(k_scale)), (layer._v_scale, torch.tensor(v_scale))):
                buffer.resize_(scale.shape).copy_(scale)

    def page_size(self):
        return self.cache_config.block_size

    def fused_weights(self):
        """For each of the first layer's tensors: its address and type, and the parameter of vLLM's that holds it."""
        layer = self._mla_layers()[0]
        owners = {each.untyped_storage().data_ptr(): name for name, each in reversed(list(layer.named_parameters()))}
        fields = vars(layer.fused.prolog) | vars(layer.fused.output)
        if indexer := getattr(layer, "fused_indexer", None):
            fields |= vars(indexer.w)
        return {
            name: (each.data_ptr(), each.dtype, owners.get(each.untyped_storage().data_ptr()))
            for name, each in fields.items()
            if isinstance(each, torch.Tensor)
        }

    def weight_bytes(self):
        """Of all the memory that the first MLA layer's parameters keep."""
        storages = [each.untyped_storage() for each in self._mla_layers()[0].parameters()]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    def _mla_layers(self):
        return [getattr(each.self_attn, "mla_attn", each.self_attn) for each in self.get_model().model.layers]


def _spoiling(spoil):
    """Returns a context in which the fused layer gives its operator spoiled arguments."""
    return mock.patch.object(fused, "mla_layer", functools.partial(spoil, fused.mla_layer))


def _in_halves(layer, *args, **kwargs):
    return layer(*args, **kwargs | {"rope_order": "halves"})


def _without_yarn(layer, *args, **kwargs):
    return layer(*args, **kwargs | {"softmax_scale": 192**-0.5})


def _one_slot_on(layer, x, w, cos, sin, slots, *args, **kwargs):
    return layer(x, w, cos, sin, slots.where(slots < 0, slots + 1), *args, **kwargs)


def _lowest_scores():
    from cute_kernels.plugins.vllm import sparse_layer

    select = sparse_layer.select_keys
    return mock.patch.object(sparse_layer, "select_keys", lambda q, w, *args, **kw: select(q, -w, *args, **kw))


def _index_rope_order():
    def other_order(prolog, x, mla_w, w, *args, **kwargs):
        return prolog(x, mla_w, dataclasses.replace(w, interleaved=not w.interleaved), *args, **kwargs)

    return mock.patch.object(fused, "indexed_prolog", functools.partial(other_order, fused.indexed_prolog))


FAULTS = {
    "lowest scores": _lowest_scores,
    "index rope order": _index_rope_order,
    "rope order": functools.partial(_spoiling, _in_halves),
    "scale": functools.partial(_spoiling, _without_yarn),
    "slot": functools.partial(_spoiling, _one_slot_on),
}
