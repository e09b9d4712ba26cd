"""vLLM's own CPU platform ignores the chosen back end, and turns off much of what is tested here."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

B200 = DeviceCapability(10, 0)


class Platform(CpuPlatform):
    simple_compile_backend = "eager"  # for vLLM's small compiled functions

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = f"{__package__}.worker.Worker"
        config.scheduler_config.async_scheduling = False

    @classmethod
    def update_block_size_for_backend(cls, config):
        super(CpuPlatform, cls).update_block_size_for_backend(config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As the CUDA platform does with a back end that the user has selected."""
        if selected_backend is None:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=B200, **attn_selector_config._asdict()):
            raise ValueError(f"{selected_backend.name} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        """On a CPU, vLLM asks the platform even if the user has selected one."""
        from vllm.config import get_current_vllm_config

        selected = get_current_vllm_config().attention_config.mla_prefill_backend
        if selected is None:
            return super().get_mla_prefill_backend_cls(selector_config)
        assert not selected.get_class().validate_configuration(B200, selector_config)
        return selected.get_class()

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def get_static_graph_wrapper_cls(cls):
        return f"{__package__}.graphs.Piece"

    def get_global_graph_pool(self):
        return None
