"""SGLang's real scheduler and model runner, in this process and a step at a time."""

import itertools
from array import array

from tests.engines.sglang import on_cpu  # noqa: F401  # isort: skip

from sglang.srt.managers.io_struct import BatchTokenIDOutput, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler, SpawnRanks, publish
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from tests.engines.harness import free_port
from tests.engines.sglang.answers import TOP, Answer

SMS = 4  # the fewer, the quicker in ptxcheck
OPTIONS = {
    "attention_backend": "cute_kernels",
    "device": "cpu",
    "host": "127.0.0.1",
    "dtype": "bfloat16",
    "context_length": 1024,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "mem_fraction_static": 0.5,
    "cuda_graph_backend_decode": "disabled",
    "disable_overlap_schedule": True,
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "watchdog_timeout": 3600,
}


def resolved(path, **options):
    load_plugins()
    arguments = ServerArgs(model_path=path, nccl_port=free_port(), **OPTIONS | options)
    arguments.resolve_once()
    arguments.check_server_args()
    return arguments


class Server:
    def __init__(self, path, **options):
        arguments = resolved(path, **options)
        ports = PortArgs.init_new(arguments)
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self.scheduler = Scheduler(arguments, ports)
        self.runner = self.scheduler.tp_worker.model_runner
        self.returns_logprobs = True
        self.batches = []
        self._names = map(str, itertools.count())
        self._answers = {}
        self.scheduler.output_streamer.send_to_detokenizer.send_output = self._receive

    def generate(self, prompts, tokens):
        answers = [self.submit(prompt, tokens) for prompt in prompts]
        while self.step():
            pass
        return answers

    def submit(self, prompt, tokens):
        sampling = SamplingParams(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        sampling.normalize(None)
        request = TokenizedGenerateReqInput(
            rid=next(self._names),
            input_text=None,
            input_ids=array("q", prompt),
            input_embeds=None,
            mm_inputs=None,
            token_type_ids=None,
            sampling_params=sampling,
            return_logprob=self.returns_logprobs,
            logprob_start_len=-1,
            top_logprobs_num=TOP if self.returns_logprobs else 0,
            token_ids_logprob=None,
            stream=False,
        )
        self.scheduler.process_input_requests([request])
        return self._answers.setdefault(request.rid, Answer(prompt))

    def step(self):
        """One turn of `Scheduler.event_loop_normal`. Returns whether there was a batch."""
        scheduler = self.scheduler
        plan = scheduler.get_next_batch_to_run(running_batch=scheduler.running_batch, last_batch=scheduler.last_batch)
        scheduler.running_batch = plan.running_batch
        batch = plan.batch_to_run
        if batch:
            self.batches.append(batch.forward_mode.name)
            scheduler.process_batch_result(batch, scheduler.run_batch(batch))
        scheduler.last_batch = batch
        return bool(batch)

    def _receive(self, output, *_):
        if isinstance(output, BatchTokenIDOutput):
            for index, name in enumerate(output.rids):
                answer = self._answers[name]
                start, end = output.output_ids_offsets[index : index + 2]
                answer.tokens += output.output_ids_flat[start:end]
                answer.cached_tokens = output.request_stats[index].cached_tokens
                if self.returns_logprobs:
                    answer.top_tokens += output.output_top_logprobs_idx[index]
                    answer.top_logprobs += output.output_top_logprobs_val[index]
