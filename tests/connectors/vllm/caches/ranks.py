"""vLLM's own engine core, scheduler and cache planning, over ranks that only check their pages.

All ranks live in this process. Each byte of KV follows from its layer, its head and the tokens so
far. A step first compares all that it would attend to, and then writes its own tokens. Where a byte
lies is up to vLLM's views and to `families.py`, and shares no code with kvd.
"""

import contextlib
import copy
import time
import zlib
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers as hf
from vllm import EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, create_kv_cache_views
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import WorkerBase

import kvd
from tests.connectors.vllm.simulator import continued, hashes

torch.set_num_threads(1)  # idle threads spin, and starve the daemon
MAX_TOKENS = 2560
NOISE = torch.randint(
    1, 256, (1 << 21,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


def truth(name, view, heads, prefixes, shape):
    """[prefix, head, *shape] bytes of one of a layer's views."""
    salt = zlib.crc32(f"{name} {view}".encode())
    starts = (prefixes[:, None] + salt + torch.tensor(heads) * 7919) % (1 << 20)
    return NOISE.unfold(0, shape.numel(), 1)[starts].unflatten(2, shape)


class Cache:
    """One layer's pages on one rank, as its kernels see them."""

    def __init__(self, name, layer, group, tensor, stride, rank):
        self.name, self.layer, self.group, self.tensor = name, layer, group, tensor
        self.stride = stride  # from a block's first page to the next block's
        self.spec, self.manager = group.kv_cache_specs[name], group.manager_cls.__name__
        self.dcp = rank.dcp if group.dcp_sharded else (0, 1)
        self.turn = rank.vllm_config.parallel_config.cp_kv_cache_interleave_size
        self.views = layer.cells(tensor.view(torch.uint8))
        self.heads = []
        for view in self.views:
            first = rank.tp[0] * layer.all_heads // rank.tp[1] if layer.all_heads else 0
            self.heads.append(range(first, first + view.shape[1]))

    def attended(self, request, start):
        """The earlier tokens that a step from `start` on reads."""
        params, first = self.group.manager_config.params, 0
        if self.manager == "MambaManager":
            first = start - 1
        elif self.manager == "CircularBufferManager":
            first = start - start % self.layer.pool
        elif self.manager == "ChunkedLocalAttentionManager":
            first = start - start % params.attention_chunk_size
        elif self.manager == "DFlashSlidingWindowManager":  # it only drafts past the last token
            first = request.num_tokens - params.sliding_window
        elif hasattr(params, "sliding_window"):
            first = start - params.sliding_window + 1
            if self.group.prefix_replay_tokens:
                first = max(first, request.replay_start)
        tokens = torch.arange(min(max(first, 0), start), start)
        if self.manager == "RSWAManager":
            is_seen = (tokens < request.num_prompt_tokens) | (tokens > start - params.rswa_window)
            return tokens[is_seen]
        return tokens

    def written(self, request, start, end):
        """The tokens whose KV a step writes."""
        if self.manager == "MambaManager":
            boundary = (end - 1) // self.spec.block_size * self.spec.block_size
            exports = self.group.manager_config.params.num_prefill_checkpoint_blocks
            return torch.tensor(
                [boundary - 1, end - 1] if exports and boundary > start else [end - 1]
            )
        if self.manager == "CircularBufferManager":
            start = max(start, end - self.spec.block_size)
        elif self.layer.last_rows:
            start = max(start, end - self.layer.last_rows)
        return torch.arange(start, end)

    def cells(self, request, prefixes, row, tokens):
        """Each view, the index of these tokens' rows in it, and what they should hold."""
        per_row, size = max(self.spec.tokens_per_state, 1), self.spec.block_size
        tokens = tokens[(tokens + 1) % per_row == 0]
        rank, ranks = self.dcp
        tokens = tokens[tokens // self.turn % ranks == rank]
        local = tokens // (self.turn * ranks) * self.turn + tokens % self.turn
        ring = self.manager == "CircularBufferManager"
        blocks = torch.tensor(row)[local * 0 if ring else local // size]
        tokens, local, blocks = (values[blocks > 0] for values in (tokens, local, blocks))
        prefix = prefixes[tokens]
        if self.manager == "RSWAManager":  # an answer's tokens do not see all that came before
            prefix = prefix + (tokens >= request.num_prompt_tokens)
        offsets = local * 0 if self.manager == "MambaManager" else local % size // per_row
        contents = getattr(self.layer, "contents", self.name)
        for number, (view, heads) in enumerate(zip(self.views, self.heads, strict=True)):
            rows = view.shape[2]
            index = blocks * self.stride + offsets // rows, slice(None), offsets % rows
            yield view, index, truth(contents, number, heads, prefix, view.shape[3:])

    def check(self, request, prefixes, row, start):
        for view, index, values in self.cells(
            request, prefixes, row, self.attended(request, start)
        ):
            assert torch.equal(view[index], values), f"wrong KV in {self.name} before {start}"

    def write(self, request, prefixes, row, start, end):
        tokens = self.written(request, start, end)
        for view, index, values in self.cells(request, prefixes, row, tokens):
            view[index] = values


class Rank(WorkerBase):
    """A worker with a family's layers and vLLM's allocation, but without weights."""

    def __init__(self, config, family, number):
        parallel = config.parallel_config
        tp, dcp = parallel.tensor_parallel_size, parallel.decode_context_parallel_size
        self.rank, self.tp, self.dcp = number, (number % tp, tp), (number % dcp, dcp)
        self.vllm_config = config = copy.copy(config)
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = self.layers = {}
        self.model_runner, self.model = None, SimpleNamespace()
        stage, stages = number // tp, parallel.pipeline_parallel_size
        numbers = range(stage * family.layers // stages, (stage + 1) * family.layers // stages)
        with self.current():
            self.layers.update(family.build(config, numbers))

    @contextlib.contextmanager
    def current(self):
        places = {"_TP": self.tp, "_DCP": self.dcp, "_WORLD": (self.rank, None)}
        groups = {k: SimpleNamespace(rank_in_group=r, world_size=n) for k, (r, n) in places.items()}
        with patch.multiple(parallel_state, **groups), set_current_vllm_config(self.vllm_config):
            yield

    def get_model(self):
        return self.model

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def get_supported_kv_cache_layouts(self):
        backends = {layer.get_attn_backend() for layer in self.layers.values()}
        return [layout.name for layout in get_supported_kv_cache_layouts(backends)]

    def determine_available_memory(self):
        return 1 << 40

    def initialize_from_config(self, configs):
        config, groups = configs[self.rank], configs[self.rank].kv_cache_groups
        attention = [
            [
                worker_utils.AttentionGroup(self.layers[name].get_attn_backend(), [name], spec, n)
                for name, spec in group.kv_cache_specs.items()
                if spec.has_layer_views
            ]
            for n, group in enumerate(groups)
        ]
        sizes = worker_utils.prepare_kernel_block_sizes(config, attention)
        tensors = self.allocate(config, sizes)
        self.caches, self.blocks = [], []
        for each in (each for table in attention for each in table):
            (name,), table, spec = each.layer_names, each.kv_cache_group_id, each.kv_cache_spec
            own, layer = tensors[name], self.layers[name]
            if isinstance(spec, AttentionSpec):
                size = worker_utils.select_common_block_size(sizes[table], [each.backend], [spec])
                each.kernel_block_size = size
                own = each.map_kv_cache_to_kernel_blocks(own)
            stride = each.kernel_block_stride or spec.block_size // sizes[table]
            layer.kv_cache = own
            if not groups[table].host_resident:
                self.blocks.append(tensors[name].unflatten(0, (config.num_blocks, -1)))
            self.caches.append((table, Cache(name, layer, groups[table], own, stride, self)))
        self.connector = KVConnectorFactory.create_connector(
            self.vllm_config, KVConnectorRole.WORKER, config
        )
        self.connector.register_kv_caches(tensors)

    def zeros(self, size):
        return kvd.shared_empty((size,), dtype=torch.int8)

    def allocate(self, config, sizes):
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        device = copy.copy(config)
        device.kv_cache_tensors = [t for t in config.kv_cache_tensors if not t.host_resident]
        tensors = worker_utils.allocate_kv_cache(device, "cpu", layout, sizes, self.zeros)
        host = [t for t in config.kv_cache_tensors if t.host_resident]
        memory = host and self.zeros(host[0].size)
        for placed in host:
            spec = config.kv_cache_groups[config.host_group_ids[0]].kv_cache_specs[placed.layers[0]]
            count = config.num_blocks_of(placed)
            views = create_kv_cache_views(memory, spec, count, layout, placed)
            tensors.update(zip(placed.layers, views, strict=True))
        return tensors

    def get_kv_connector_handshake_metadata(self):
        return {divmod(self.rank, self.tp[1]): self.connector.get_handshake_metadata()}

    def run(self, output, work):
        connector = self.connector
        connector.bind_connector_metadata(output.kv_connector_metadata)
        for blocks in self.blocks:
            if output.new_block_ids_to_zero:
                blocks[output.new_block_ids_to_zero] = 0
            for source, target in output.kv_cache_block_copies or ():
                blocks[target] = blocks[source]
        connector.start_load_kv(None)
        for request, prefixes, rows, start, end in work:
            for table, cache in self.caches:
                self.compute(cache, request, prefixes, rows[table], start, end)
        connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )

    def compute(self, cache, request, prefixes, row, start, end):
        cache.check(request, prefixes, row, start)
        cache.write(request, prefixes, row, start, end)

    def shutdown(self):
        if connector := getattr(self, "connector", None):
            connector.shutdown()


class Ranks(Executor):
    """Runs each call on one rank after the other."""

    supports_pp = True
    family = scheduler = worker = None

    def _init_executor(self):
        count = self.parallel_config.world_size
        self.ranks = [self.worker(self.vllm_config, self.family, n) for n in range(count)]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        results = []
        for rank in self.ranks if method in vars(Rank) else ():
            with rank.current():
                results.append(getattr(rank, method)(*args, **kwargs or {}))
        return results

    def check_health(self):
        pass

    def execute_model(self, output, non_block=False):
        work, sampled = [], []
        for name, count in output.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            tokens = continued(request.prompt_token_ids, end + 1)
            rows = self.scheduler.kv_cache_manager.get_block_ids(name)
            work.append((request, torch.tensor(hashes(tokens, 0)), rows, end - count, end))
            sampled.append([tokens[end]] if end >= request.num_tokens else [])
        names = list(output.num_scheduled_tokens)
        self.result = self.kv_output_aggregator.aggregate(
            [
                ModelRunnerOutput(
                    req_ids=names,
                    sampled_token_ids=sampled,
                    kv_connector_output=rank.run(output, work),
                )
                for rank in self.ranks
            ]
        )
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar, non_block=False):
        future = Future()
        future.set_result(self.result)
        return future if non_block else self.result


class Engine:
    """One family at one split."""

    def __init__(
        self, family, connector, folder, tp=1, pp=1, dcp=1, worker=Rank, lookahead=0, **args
    ):
        heads = {"num_attention_heads": 16, "num_key_value_heads": family.kv_heads}
        shapes = hf.LlamaConfig(num_hidden_layers=family.layers, index_topk=256, **heads)
        shapes.architectures, shapes.max_position_embeddings = ["LlamaForCausalLM"], MAX_TOKENS
        shapes.save_pretrained(folder)
        executor = type("Ranks", (Ranks,), {"family": family, "worker": worker})
        args = {
            "block_size": family.block_size,
            "num_gpu_blocks_override": family.blocks,
            "max_num_batched_tokens": 1000,
            "max_num_seqs": 4,
        } | args
        self.config = config = EngineArgs(
            model=str(folder),
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enforce_eager=True,
            load_format="dummy",
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            distributed_executor_backend=executor,
            kv_transfer_config=connector,
            **args,
        ).create_engine_config()
        # The CPU platform would refuse these.
        config.cache_config.cache_dtype = family.kv_dtype
        config.cache_config.mamba_block_size = config.cache_config.block_size
        config.parallel_config.decode_context_parallel_size = dcp
        config.parallel_config.cp_kv_cache_interleave_size = 4 if dcp > 1 else 1  # a pooled row
        config.num_hash_lookahead_tokens = lookahead
        vars(config)["_resolve_num_hash_lookahead_tokens"] = lambda: lookahead
        with patch("kvd.connectors.vllm.keys.keys.lookahead_tokens", lambda _: lookahead):
            self.core = EngineCore(config, executor, False)
        self.scheduler = self.core.model_executor.scheduler = self.core.scheduler
        self.scheduler.connector.get_kv_connector_stats = lambda: None  # it would clear the counts
        self._count = 0

    @property
    def kvd(self):
        """The scheduler's half of the connector."""
        connector = self.scheduler.connector
        return getattr(connector, "_connectors", [connector])[-1]._scheduler

    def run(self, prompt, count=3, params=None, forget=True):
        """Returns the tokens that kvd loaded, and the parameters for decode."""
        if forget:
            assert self.core.reset_prefix_cache()
        self._count += 1
        extra = params and {"kv_transfer_params": dict(params)}
        request = EngineCoreRequest(
            request_id=str(self._count),
            prompt_token_ids=list(prompt),
            sampling_params=SamplingParams(max_tokens=count, extra_args=extra),
            arrival_time=time.time(),
            **dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt"]),
            data_parallel_rank=None,
        )
        self.core.add_request(*self.core.preprocess_add_request(request))
        outputs, loaded, deadline = [], self._loaded(), time.monotonic() + 120
        while self.scheduler.has_requests() or self.core.batch_queue:
            assert time.monotonic() < deadline, "the engine makes no progress"
            results, has_run = self.core.step_fn()
            outputs += [output for result in (results or {}).values() for output in result.outputs]
            time.sleep(0 if has_run else 0.002)
        assert outputs[-1].finish_reason.name == "LENGTH"
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        return self._loaded() - loaded, outputs[-1].kv_transfer_params

    def _loaded(self):
        return self.kvd.counts["loaded_tokens"] if self.kvd else 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()
        self.core.model_executor.shutdown()
