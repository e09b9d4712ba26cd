"""What runs in SGLang's process. `runs.py` calls these, each in a process of its own."""

import contextlib
import inspect
import logging
from collections import Counter

from tests.engines.sglang import on_cpu, server  # isort: skip

import sglang.srt.models.registry  # noqa: F401  # it imports every model, which takes seconds

import ptxcheck
from cute_kernels.runtime.executor import Rehearsal
from cute_kernels.runtime.signature import signature_of
from tests.engines.sglang import changes, graph
from tests.engines.sglang.answers import TOP, Answer, Served


def serve(path, rounds, tokens, *, executor="reference", change=(), in_graph=False, records=False, **options):
    """Each round is some prompts, which are served together and may share a prefix with an earlier round's.

    `executor` is "reference", "kernels", or "names", where kernels are chosen but neither compiled nor run.
    `change` lists functions of `changes`, each by its name or as a tuple of its name and further arguments.
    With `records`, logits are taken from the model: SGLang mixes no batches whose log-probabilities it returns.
    """
    served = Served()
    _collect_warnings(served.warnings)
    on_cpu.use_portable_paths()
    with contextlib.nullcontext() if executor == "reference" else ptxcheck.checking(sms=server.SMS) as session:
        _apply(change, None)
        rehearsed = set()
        if session:
            session.rehearse = Rehearsal(session.target, lambda *variant: rehearsed.add(_key(*variant))).rehearse
        running = server.Server(path, **options)
        if session:
            del session.rehearse
            _watch_launches(session, served, rehearsed, runs=executor == "kernels")
        _apply(change, running)
        if in_graph:
            graph.replay_decoding(running.runner)
        if records:
            running.returns_logprobs = False
            _record_steps(running.runner, served.steps)
        if records and "speculative_algorithm" in options:
            _record_steps(running.scheduler.draft_worker.draft_worker.draft_runner, served.steps)
        for prompts in rounds:
            served.answers += running.generate(prompts, tokens)

    served.batches = Counter(running.batches)
    served.pool = type(running.runner.token_to_kv_pool).__name__
    model = running.runner.model
    layers = [each.forward_prepare.__self__ for each in model.modules() if "forward_prepare" in vars(each)]
    served.fused_layers = len(layers)
    served.copied_bytes = sum(_copied_bytes(layer) for layer in layers)
    return served


def resolve(path, flags):
    """From a command line to the fields that the plugin may change, or to its refusal."""
    from sglang.srt.arg_groups.model_override_base import resolved_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    arguments = prepare_server_args(["--model-path", path, "--device", "cpu", *flags.split()])
    try:
        arguments.resolve_once()
    except ValueError as error:
        return str(error)
    view = resolved_view(arguments)
    return {"backend": view.attention_backend, "page_size": view.page_size}


def footprint(path, prompt):
    """Serves on one of SGLang's own back ends. Returns the answers, and the hooks and modules that the plugin added."""
    import sys

    from sglang.srt.plugins.hook_registry import HookRegistry

    answers = server.Server(path, attention_backend="torch_native").generate([prompt], 2)
    modules = {name.rpartition(".")[2] for name in sys.modules if name.startswith("cute_kernels.plugins.sglang.")}
    return answers, list(HookRegistry._hooks), modules


def _apply(listed, running):
    for each in listed:
        name, *arguments = (each,) if isinstance(each, str) else each
        function = getattr(changes, name)
        takes_server = "server" in inspect.signature(function).parameters
        if takes_server and running:
            function(running, *arguments)
        elif not takes_server and not running:
            function(*arguments)


def _collect_warnings(messages):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("cute_kernels.plugins").addHandler(handler)


def _key(kernel, signature):
    """What a GPU's executor keeps its loaded kernels by."""
    return kernel, repr(signature)


def _watch_launches(session, served, rehearsed, runs):
    prepare = session.prepare

    def watching(kernel, **arguments):
        if _key(kernel, signature_of(arguments)) not in rehearsed:
            served.compiled_late.add(repr(kernel))
        run = prepare(kernel, **arguments) if runs else lambda: None

        def start():
            served.launches[kernel.name] += 1
            run()

        return start

    session.prepare = watching


def _record_steps(runner, steps):
    """Keeps each row of logits with the text that it follows. A wrong draft is only rejected, and changes no answer."""
    forward = runner.model.forward
    texts = {}

    def recording(input_ids, positions, batch, **kwargs):
        output = forward(input_ids, positions, batch, **kwargs)
        has_prompts = batch.forward_mode.is_extend_without_speculative()
        counts = batch.extend_seq_lens_cpu if has_prompts else [len(input_ids) // batch.batch_size] * batch.batch_size
        followed = []
        requests = zip(batch.req_pool_indices.tolist(), input_ids.split(counts), positions.split(counts), strict=True)
        for request, tokens, places in requests:
            first = int(places[0])
            text = texts[request] = texts.get(request, [])[:first] + tokens.tolist()
            assert len(text) == first + len(tokens)
            followed += [text] if has_prompts else [text[: place + 1] for place in places.tolist()]
        for text, logits in zip(followed, output.next_token_logits, strict=True):
            values, tokens = logits.float().log_softmax(-1).topk(TOP)
            answer = Answer(text, tokens[:1].tolist(), [tokens.tolist()], [values.tolist()])
            steps.setdefault(batch.forward_mode.name, []).append(answer)
        return output

    runner.model.forward = recording


def _copied_bytes(ours):
    """Of the fused layer's tensors that are not in the memory of SGLang's layer."""
    layer = ours._layer
    theirs = {each.untyped_storage().data_ptr() for each in (*layer.parameters(), layer.w_kc, layer.w_vc)}
    values = (*vars(ours._fused.prolog).values(), *vars(ours._fused.output).values())
    tensors = [each for each in values if hasattr(each, "untyped_storage")]
    assert len(tensors) >= 7
    return sum(each.nbytes for each in tensors if each.untyped_storage().data_ptr() not in theirs)
